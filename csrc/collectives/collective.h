#pragma once

#include <chrono>
#include <string>

#include "ir/collective.h"
#include "ir/fragment.h"

namespace torus::collectives {

/// One of the few exchanges that all of `torch.distributed` comes down to.
struct Collective {
  enum class Kind : uint8_t {
    kBarrier,
    kBroadcast,
    kAllReduce,
    kReduceScatter,
    kAllGather,
    kAllToAll,
    kSend,
    kReceive,
  };
  static constexpr int64_t kAnyRank = -1;
  static constexpr int kMaxTag = 1 << 29;

  Kind kind = Kind::kBarrier;
  /// What the user called, as in "all_reduce (AVG)". The ranks must agree on it.
  std::string name;
  /// What this rank gives. To receive, what the other does.
  Type operand{DType::kU8, {0}};
  ir::Prim combine = ir::Prim::kAdd;
  /// The root of a broadcast, or the other end of a transfer, as a rank of the group.
  int64_t peer = 0;
  int tag = 0;
  /// For an all-to-all, how many elements go to and come from each rank.
  Dims sent;
  Dims received;
  /// Whether every rank does the same with its result, so that it may stay inside a program.
  bool is_symmetric = false;
  /// Collectives of CPU tensors have an order of their own, as with "cpu:gloo,cuda:nccl". An
  /// asynchronous checkpoint issues them from another thread.
  bool is_on_host = false;
  /// Zero stands for the group's.
  std::chrono::milliseconds timeout{};

  bool is_transfer() const { return kind == Kind::kSend || kind == Kind::kReceive; }
  /// Whether the result has the type of the operand, and on the host takes its memory.
  bool is_in_place() const { return kind == Kind::kBroadcast || kind == Kind::kAllReduce; }
  bool has_operand() const { return kind != Kind::kReceive && operand.elements() > 0; }
  Type result(int64_t group_size) const;

  /// All that the ranks must agree on, in words.
  std::string terms() const;
  /// Each half adds up to zero over the ranks, if each expects what the others send it.
  Digest imbalance(int64_t rank) const;

  /// The StableHLO form. An all-to-all must be even, and a transfer goes from replica 0 to 1.
  ir::FragmentRef lower(const ir::Teams& teams) const;
};

}  // namespace torus::collectives
