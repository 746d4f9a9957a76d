#pragma once

// A compiled graph makes the same ops whenever its arguments look the same. A tape keeps them, so
// that later calls need neither Python nor the dispatcher.

#include <ATen/core/ivalue.h>

#include <unordered_map>
#include <unordered_set>

#include "aten/signature.h"
#include "engine/op.h"

namespace torus::aten {

class Contents;

using IValues = std::vector<c10::IValue>;

class Tape {
 public:
  class Recorder;

  /// All that decides the ops of the current compiled call. Empty if no tape can stand for it.
  static std::optional<Signature::Key> key_for(const IValues& arguments);

  /// Queues the ops for arguments with the recorded key, and returns the graph's results.
  IValues play(const IValues& arguments) const;

 private:
  /// Numbers the values of a call: one for each argument, and then those that the call makes.
  using Slot = int32_t;

  struct Made {
    Slot slot = 0;
    TypeRef type;
    bounds::ShapeRef padding;
  };
  struct Step {
    ir::FragmentRef fragment;
    std::vector<Slot> inputs;
    std::vector<engine::Scalar> scalars;
    std::vector<Made> outputs;
    /// As in `Op`.
    std::vector<std::pair<int32_t, Slot>> writes;
    engine::Site site;
    uint64_t foreach_call = 0;
    std::shared_ptr<const engine::Joint> joint;
    int64_t random_words = 0;
    /// Positions in `scalars` that take the seed or the counter, each with its `ir::Source::index`.
    std::vector<std::pair<size_t, int32_t>> random_scalars;
  };
  struct NewStorage {
    int64_t bytes = 0;
    Slot value = 0;
  };
  struct Result {
    /// For all but tensors.
    c10::IValue constant;
    /// The argument `n >= 0` whose storage it sees, or `~n` for the nth new storage.
    std::optional<int32_t> storage;
    bool is_argument = false;
    ops::View view;
  };

  engine::Op op_for(const Step& step, std::vector<engine::Hold>& values) const;
  IValues results_from(const IValues& arguments, const std::vector<c10::Storage>& storages) const;

  c10::DeviceIndex device_ = 0;
  Slot slots_ = 0;
  /// Fills and tables.
  std::vector<std::pair<Slot, engine::Hold>> constants_;
  std::vector<Step> steps_;
  /// The arguments that the graph changes, with their new values.
  std::vector<std::pair<size_t, Slot>> writes_;
  std::vector<NewStorage> storages_;
  std::vector<Result> results_;
};

/// While one exists, it is told of this thread's ops.
class Tape::Recorder {
 public:
  /// A traced graph's other tensors are constants. Those of plain Python may change between calls.
  Recorder(IValues arguments, bool is_traced);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder();

  static Recorder* current();
  /// Says that the host is doing something that a tape would not repeat, such as reading a value.
  static void spoil();
  static void note_new(const Contents& contents);
  static void note_use(const Contents& contents);

  void add(const engine::Op& op, const ops::Recipe& recipe, c10::DeviceIndex device);
  /// Null if the call cannot be repeated from a tape.
  std::shared_ptr<const Tape> finish(const IValues& results);

 private:
  Slot add_slot(const engine::ValueRef& value);
  Slot slot_of(const engine::Hold& value, bool is_table = false);
  void add_result(const c10::IValue& result);

  Recorder* outer_;
  IValues arguments_;
  Tape tape_;
  std::vector<engine::ValueRef> values_;
  std::unordered_map<const engine::Value*, Slot> slots_;
  std::unordered_map<const Contents*, int32_t> storages_;
  /// The arguments' storages, and those that the call has made.
  std::unordered_set<const Contents*> own_storages_;
  bool is_traced_;
  bool spoiled_ = false;
};

}  // namespace torus::aten
