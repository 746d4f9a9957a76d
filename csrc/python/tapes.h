#pragma once

#include <pybind11/pybind11.h>

#include "aten/tape.h"

namespace torus::python {

/// The tapes of one graph, by what its arguments look like. Guarded by the GIL.
class Tapes {
 public:
  /// Beyond this many kinds of call, all are forgotten.
  static constexpr size_t kMaxKinds = 64;

  /// As for `Tape::Recorder`.
  explicit Tapes(bool is_traced) : is_traced_(is_traced) {}

  /// Does what `graph(arguments)` does, which empties the list. A kind of call is recorded when it
  /// comes up a second time, since one whose sizes keep changing may never do so.
  pybind11::object run(const pybind11::function& graph, const pybind11::list& arguments);

 private:
  struct Kind {
    bool recorded = false;
    std::shared_ptr<const aten::Tape> tape;
  };

  bool is_traced_;
  std::unordered_map<aten::Signature::Key, Kind, aten::Signature::KeyHash> kinds_;
};

}  // namespace torus::python
