#pragma once

#include <array>
#include <atomic>
#include <cstring>
#include <memory>
#include <optional>
#include <utility>

#include "base/type.h"
#include "bounds/shape.h"
#include "engine/signal.h"
#include "pjrt/buffer.h"

namespace torus::engine {

/// A number on the host, already in the type that a program takes it in.
struct Scalar {
  DType dtype = DType::kF32;
  std::array<uint64_t, 2> bits{};

  template <class T>
  static Scalar of(DType dtype, T number) {
    Scalar scalar{dtype};
    std::memcpy(scalar.bits.data(), &number, sizeof number);
    return scalar;
  }
  /// Repeats it all through `bytes`.
  void fill(std::span<std::byte> bytes) const;
  bool operator==(const Scalar&) const = default;
};

/// The bytes that one device's buffers take, with the device's padding.
using Ledger = std::atomic<int64_t>;

/// What a tensor is to a training loop. Only a dry run is told.
enum class Role : uint8_t { kActivation, kParameter, kGradient, kOptimizerState };

struct Life;
class Outcome;
struct Shadow;
struct Track;

/// An array that never changes. It is a constant fill, or is waiting for its op, or has a buffer.
class Value {
 public:
  explicit Value(TypeRef type, bounds::ShapeRef padding = nullptr)
      : type_(std::move(type)), padding_(std::move(padding)) {}
  Value(TypeRef type, Scalar fill) : type_(std::move(type)), fill_(fill) {}
  Value(const Value&) = delete;
  Value& operator=(const Value&) = delete;
  ~Value() { release_buffer(); }

  /// Of the buffer, padding included.
  const TypeRef& type() const { return type_; }
  /// Where the elements lie in the buffer. Null if they fill it.
  const bounds::ShapeRef& padding() const { return padding_; }
  const std::optional<Scalar>& fill() const { return fill_; }

  /// Whether a storage, a queued op or a host read still wants it. Once false, it stays false.
  bool wanted() const { return holds_.load(std::memory_order_acquire) > 0; }

  const pjrt::Buffer& buffer() const { return buffer_; }
  void adopt(pjrt::Buffer buffer, Ledger& ledger);
  /// Counts it as taking `bytes` until its buffer is released.
  void charge(int64_t bytes, Ledger& ledger);
  pjrt::Buffer release_buffer();

  /// Set by the launcher; null for uploads and fills.
  std::shared_ptr<const Outcome> outcome;
  size_t place_in_outcome = 0;

  /// For the result of an exchange, fires when it has its buffer or its outcome. Else null.
  SignalRef arrival;

  /// For an upload, tells its line and its kind from those of others. Else 0.
  uint64_t upload_key = 0;
  /// Whether it is the zeros that stand for a storage that was never written.
  bool is_blank = false;

  // Notes of a dry run.
  std::atomic<Role> role = Role::kActivation;
  std::shared_ptr<Life> life;
  /// Null where its contents cannot be worked out.
  std::shared_ptr<Shadow> shadow;

  // Notes of the queue, under its mutex.
  bool is_queued() const { return producer != 0 && ticket == 0; }
  Track* track = nullptr;  ///< Where the op that makes it was queued.
  uint64_t producer = 0;   ///< The serial number of the op that makes it, or 0.
  uint64_t ticket = 0;     ///< Of the launch that makes it, or 0.
  uint64_t segment = 0;    ///< The segment that `slot` belongs to.
  int32_t slot = 0;
  /// The exchanges that read it. They take no `Hold`, or their timing would decide what is donated.
  std::vector<SignalRef> borrowers;

 private:
  friend class Hold;

  TypeRef type_;
  bounds::ShapeRef padding_;
  std::optional<Scalar> fill_;
  pjrt::Buffer buffer_;
  Ledger* ledger_ = nullptr;
  int64_t charged_ = 0;
  std::atomic<int32_t> holds_ = 0;
  /// The one reference that all holds share, so that each costs one atomic count and not two.
  std::shared_ptr<Value> while_held_;
};

/// Keeps a value in memory, and says nothing about whether it will be read.
using ValueRef = std::shared_ptr<Value>;

/// A claim on a value's contents: while one exists, the value is computed and is not donated.
class Hold {
 public:
  Hold() = default;
  /// The first claim on `value`. Others are copies of it.
  explicit Hold(ValueRef value) : value_(value.get()) {
    if (value_ == nullptr) return;
    value_->holds_.store(1, std::memory_order_relaxed);
    value_->while_held_ = std::move(value);
  }
  Hold(const Hold& other) : value_(other.value_) {
    if (value_ != nullptr) value_->holds_.fetch_add(1, std::memory_order_relaxed);
  }
  Hold(Hold&& other) noexcept : value_(std::exchange(other.value_, nullptr)) {}
  Hold& operator=(Hold other) noexcept {
    std::swap(value_, other.value_);
    return *this;
  }
  ~Hold() {
    if (value_ != nullptr && value_->holds_.fetch_sub(1, std::memory_order_acq_rel) == 1) {
      const ValueRef last = std::move(value_->while_held_);
    }
  }

  explicit operator bool() const { return value_ != nullptr; }
  Value* operator->() const { return value_; }
  const ValueRef& ref() const { return value_ != nullptr ? value_->while_held_ : kNone; }

 private:
  static inline const ValueRef kNone;

  Value* value_ = nullptr;
};

}  // namespace torus::engine
