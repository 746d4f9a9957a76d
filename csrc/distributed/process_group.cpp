#include "distributed/process_group.h"

#include <numeric>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "aten/backend.h"
#include "aten/storage.h"
#include "collectives/lanes.h"
#include "collectives/receives.h"
#include "distributed/packing.h"
#include "distributed/reduction.h"
#include "distributed/sparse_sum.h"

namespace torus::distributed {
namespace {

using c10d::OpType;
using collectives::Collective;
using Handle = ProcessGroup::Handle;
using Kind = Collective::Kind;

bool is_even(const Dims& counts) {
  return std::ranges::count(counts, counts[0]) == std::ssize(counts);
}

/// Padding would hide it if the ranks disagreed on uneven sizes, so those are part of the name.
std::string name_for(const char* name, const Dims& counts) {
  return is_even(counts) ? name : str(name, " in parts of ", counts);
}

Collective all_to_all(Dims sent, Dims received) {
  const bool is_symmetric = is_even(sent) && sent == received;
  return {.kind = Kind::kAllToAll,
          .name = "all_to_all",
          .sent = std::move(sent),
          .received = std::move(received),
          .is_symmetric = is_symmetric};
}

template <class Item>
const Item& only(const std::vector<Item>& items) {
  TORCH_CHECK_VALUE(items.size() == 1,
                    "A rank drives one device, so it gives one tensor or list, "
                    "but this one gave ",
                    items.size());
  return items[0];
}

void check_alike(const char* name, const at::Tensor& a, const at::Tensor& b) {
  TORCH_CHECK_TYPE(a.scalar_type() == b.scalar_type(), name,
                   " needs tensors of one dtype, but got ", a.scalar_type(), " and ",
                   b.scalar_type());
  TORCH_CHECK_VALUE(a.device() == b.device(), name, " needs tensors on one device, but got ",
                    a.device(), " and ", b.device());
}

void check_parts(const char* name, const at::Tensor& whole, const at::Tensor& part, int64_t parts) {
  check_alike(name, whole, part);
  TORCH_CHECK_VALUE(whole.numel() == parts * part.numel(), name, " needs a tensor with ", parts,
                    " times the elements of one of shape ", part.sizes(), ", but got shape ",
                    whole.sizes());
}

void check_pairs(const char* name, const Tensors& outputs, const Tensors& inputs) {
  TORCH_CHECK_VALUE(outputs.size() == inputs.size(), name, " got ", inputs.size(), " inputs and ",
                    outputs.size(), " outputs");
}

/// The parts of complex numbers can be added separately, and nothing more.
c10d::ReduceOp checked(const c10d::ReduceOp& op, const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(!tensor.is_complex() || c10d::isComplexViewAsRealAllowed(op),
                   "Complex tensors can only be summed or averaged over the ranks.");
  return op;
}

void wait_for_collectives(const collectives::Group* group) {
  collectives::drain_lanes(group);
  wait_for_programs();
}

/// DistributedDataParallel warns without one. The host's clock says nothing of the device's work.
class NoTimer final : public c10d::Timer {
 public:
  std::optional<int64_t> measureDifference(Event /*start*/, Event /*end*/) override { return {}; }
};

const bool kRegistered =
    (c10d::TimerRegistry()->Register(
         aten::kDeviceType, [](c10::Device /*device*/) { return std::make_unique<NoTimer>(); }),
     true);

}  // namespace

ProcessGroup::ProcessGroup(const Gloo& gloo, Dims members, bool connected, bool is_world,
                           const ProcessGroup* world)
    : ProcessGroup(std::make_shared<collectives::Group>(gloo_wire(gloo), std::move(members),
                                                        gloo.main->getRank(), connected),
                   gloo, is_world, world) {}

ProcessGroup::ProcessGroup(int rank, Dims members, bool is_world, const ProcessGroup* world)
    : ProcessGroup(std::make_shared<collectives::Group>(nullptr, std::move(members), rank, true),
                   {}, is_world, world) {}

ProcessGroup::ProcessGroup(const std::shared_ptr<collectives::Group>& group, Gloo gloo,
                           bool is_world, const ProcessGroup* world)
    : c10d::Backend(static_cast<int>(group->rank()), static_cast<int>(group->size())),
      gloo_(std::move(gloo)),
      communicator_(group, is_world ? group : world_of(world)) {}

std::shared_ptr<collectives::Group> ProcessGroup::world_of(const ProcessGroup* world) {
  return world != nullptr ? world->communicator_.group() : nullptr;
}

void finish_collectives(const collectives::Group* group) {
  collectives::drop_unawaited_receives(group);
  wait_for_collectives(group);
}

void ProcessGroup::setTimeout(std::chrono::milliseconds timeout) {
  if (!gloo_.main) return;
  gloo_.main->setTimeout(timeout);
  gloo_.for_host->setTimeout(timeout);
}

void ProcessGroup::shutdown() { finish_collectives(communicator_.group().get()); }

void ProcessGroup::waitForPendingWorks() { wait_for_collectives(communicator_.group().get()); }

c10::intrusive_ptr<c10d::Backend::Options> ProcessGroup::getBackendOptions() {
  auto options = c10::make_intrusive<Options>(getBackendName());
  if (gloo_.main) options->timeout = gloo_.main->getBackendOptions()->timeout;
  return options;
}

ProcessGroup::Connector& ProcessGroup::connector() {
  static auto& instance = *new Connector();
  return instance;
}

c10::intrusive_ptr<c10d::Backend> ProcessGroup::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                      const std::vector<int>& ranks,
                                                      const c10::intrusive_ptr<Options>& options) {
  Dims members;
  for (const int rank : ranks) {
    check_rank(rank);
    members.push_back(communicator_.group()->members()[rank]);
  }
  const auto own = std::ranges::find(ranks, rank_);
  if (own == ranks.end()) return {};
  return connector()(store, own - ranks.begin(), std::move(members), options->timeout);
}

void ProcessGroup::startCoalescing() {
  batch_ = c10::make_intrusive<Work>(rank_, OpType::COALESCED);
}

Handle ProcessGroup::endCoalescing() {
  TORCH_CHECK(batch_, "No batch of collectives has been started.");
  return std::exchange(batch_, {});
}

Handle ProcessGroup::issue(OpType type, Tensors outputs, const std::function<void(Work&)>& body) {
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  auto work = c10::make_intrusive<Work>(rank_, type, std::move(outputs));
  body(*work);
  if (batch_) batch_->absorb(*work);
  return work;
}

void ProcessGroup::check_rank(int64_t rank) const {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "There is no rank ", rank, " in a group of ", size_);
}

void ProcessGroup::check_list(const char* name, const Tensors& list, const at::Tensor& like) const {
  TORCH_CHECK_VALUE(std::ssize(list) == size_, name, " needs a tensor for each of the ", size_,
                    " ranks, but got ", list.size());
  for (const at::Tensor& tensor : list) check_alike(name, tensor, like);
}

Handle ProcessGroup::barrier(const c10d::BarrierOptions& options) {
  return issue(OpType::BARRIER, {}, [&](Work& work) {
    work.add(communicator_.start_barrier(std::max(options.timeout, kNoTimeout)), nullptr);
  });
}

// Every barrier names all the ranks that are missing.
void ProcessGroup::monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) {
  barrier(options)->wait();
}

Handle ProcessGroup::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const int64_t root = options.rootRank;
  check_rank(root);
  return issue(OpType::BROADCAST, tensors, [&](Work& work) {
    const Collective collective{
        .kind = Kind::kBroadcast, .name = str("broadcast from ", root), .peer = root};
    work.add(communicator_.start(collective, as_real(only(tensors))),
             rank_ == root ? nullptr : into(tensors[0]));
  });
}

Handle ProcessGroup::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (!only(tensors).is_sparse()) return allreduce_coalesced(tensors, {options});
  TORCH_CHECK_VALUE(options.reduceOp == c10d::ReduceOp::SUM && !batch_,
                    "A sparse tensor can only be summed over the ranks, and not in a batch.");
  return issue(OpType::ALLREDUCE, tensors, [&](Work& /*work*/) { sum_sparse(*this, tensors[0]); });
}

Handle ProcessGroup::allreduce_coalesced(Tensors& tensors,
                                         const c10d::AllreduceCoalescedOptions& options) {
  return issue(OpType::ALLREDUCE, tensors, [&](Work& work) {
    for (const at::Tensor& tensor : tensors) {
      add_reduction(communicator_, work,
                    {.kind = Kind::kAllReduce, .name = "all_reduce", .is_symmetric = true},
                    checked(options.reduceOp, tensor), as_real(tensor), into(tensor));
    }
  });
}

Handle ProcessGroup::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const int64_t root = options.rootRank;
  check_rank(root);
  return issue(OpType::REDUCE, tensors, [&](Work& work) {
    const at::Tensor& tensor = only(tensors);
    add_reduction(communicator_, work, {.kind = Kind::kAllReduce, .name = str("reduce to ", root)},
                  checked(options.reduceOp, tensor), as_real(tensor),
                  rank_ == root ? into(tensor) : nullptr);
  });
}

Handle ProcessGroup::reduce_scatter(Tensors& outputs, Lists& inputs,
                                    const c10d::ReduceScatterOptions& options) {
  return issue(OpType::REDUCE_SCATTER, outputs, [&](Work& work) {
    const Tensors& parts = only(inputs);
    check_list("reduce_scatter", parts, only(outputs));
    check_parts("reduce_scatter", outputs[0], parts[rank_], 1);
    const Dims counts = counts_in(parts);
    add_reduction(communicator_, work,
                  {.kind = Kind::kReduceScatter,
                   .name = name_for("reduce_scatter", counts),
                   .is_symmetric = is_even(counts)},
                  checked(options.reduceOp, outputs[0]), joined(parts, std::ranges::max(counts)),
                  into(outputs[0]));
  });
}

Handle ProcessGroup::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::ReduceScatterOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return reduce_scatter_tensor_coalesced(outputs, inputs, options);
}

Handle ProcessGroup::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                     const c10d::ReduceScatterOptions& options) {
  check_pairs("reduce_scatter", outputs, inputs);
  return issue(OpType::_REDUCE_SCATTER_BASE, outputs, [&](Work& work) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      check_parts("reduce_scatter", inputs[i], outputs[i], size_);
      add_reduction(communicator_, work,
                    {.kind = Kind::kReduceScatter, .name = "reduce_scatter", .is_symmetric = true},
                    checked(options.reduceOp, inputs[i]), as_real(inputs[i]), into(outputs[i]));
    }
  });
}

void ProcessGroup::add_all_gather(Work& work, const Tensors& outputs,
                                  const at::Tensor& input) const {
  check_list("all_gather", outputs, input);
  check_parts("all_gather", outputs[rank_], input, 1);
  const Dims counts = counts_in(outputs);
  const int64_t room = std::ranges::max(counts);
  const Collective collective{.kind = Kind::kAllGather,
                              .name = name_for("all_gather", counts),
                              .is_symmetric = is_even(counts)};
  work.add(communicator_.start(collective, padded_to(input, room)),
           into_each(outputs, Dims(size_, room)));
}

Handle ProcessGroup::allgather(Lists& outputs, Tensors& inputs,
                               const c10d::AllgatherOptions& /*options*/) {
  return issue(OpType::ALLGATHER, only(outputs),
               [&](Work& work) { add_all_gather(work, outputs[0], only(inputs)); });
}

Handle ProcessGroup::allgather_coalesced(Lists& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& /*options*/) {
  Tensors all;
  for (const Tensors& of_one_rank : outputs) {
    check_pairs("all_gather", of_one_rank, inputs);
    all.insert(all.end(), of_one_rank.begin(), of_one_rank.end());
  }
  return issue(OpType::ALLGATHER_COALESCED, all, [&](Work& work) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      Tensors of_one_input;
      for (const Tensors& of_one_rank : outputs) of_one_input.push_back(of_one_rank[i]);
      add_all_gather(work, of_one_input, inputs[i]);
    }
  });
}

Handle ProcessGroup::_allgather_base(at::Tensor& output, at::Tensor& input,
                                     const c10d::AllgatherOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

Handle ProcessGroup::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                     const c10d::AllgatherOptions& /*options*/) {
  check_pairs("all_gather", outputs, inputs);
  return issue(OpType::_ALLGATHER_BASE, outputs, [&](Work& work) {
    const Collective collective{
        .kind = Kind::kAllGather, .name = "all_gather", .is_symmetric = true};
    for (size_t i = 0; i < inputs.size(); ++i) {
      check_parts("all_gather", outputs[i], inputs[i], size_);
      work.add(communicator_.start(collective, as_real(inputs[i])), into(outputs[i]));
    }
  });
}

void ProcessGroup::add_gather(Work& work, const at::Tensor& input, int64_t root,
                              Work::Delivery deliver) const {
  check_rank(root);
  work.add(communicator_.start({.kind = Kind::kAllGather, .name = str("gather to ", root)},
                               as_real(input)),
           std::move(deliver));
}

Handle ProcessGroup::gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  const at::Tensor& input = only(inputs);
  const Tensors gathered = rank_ == options.rootRank ? only(outputs) : Tensors();
  if (rank_ == options.rootRank) check_list("gather", gathered, input);
  for (const at::Tensor& output : gathered) check_parts("gather", output, input, 1);
  return issue(OpType::GATHER, gathered, [&](Work& work) {
    add_gather(work, input, options.rootRank, into_each(gathered, counts_in(gathered)));
  });
}

Handle ProcessGroup::gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                        const c10d::GatherOptions& options) {
  const bool is_root = rank_ == options.rootRank;
  if (is_root) check_parts("gather", output, input, size_);
  return issue(OpType::GATHER, {output}, [&](Work& work) {
    add_gather(work, input, options.rootRank, is_root ? into(output) : nullptr);
  });
}

Handle ProcessGroup::scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) {
  const int64_t root = options.rootRank;
  check_rank(root);
  return issue(OpType::SCATTER, outputs, [&](Work& work) {
    const at::Tensor& output = only(outputs);
    Collective collective{.kind = Kind::kAllToAll,
                          .name = str("scatter from ", root),
                          .sent = Dims(size_, 0),
                          .received = Dims(size_, 0)};
    collective.received[root] = count_of(output);
    if (rank_ == root) {
      check_list("scatter", only(inputs), output);
      check_parts("scatter", output, inputs[0][rank_], 1);
      collective.sent = counts_in(inputs[0]);
    }
    const at::Tensor given = rank_ == root ? joined(inputs[0]) : as_real(output).new_empty(0);
    work.add(communicator_.start(std::move(collective), given), into(output));
  });
}

Handle ProcessGroup::alltoall(Tensors& outputs, Tensors& inputs,
                              const c10d::AllToAllOptions& /*options*/) {
  check_list("all_to_all", inputs, inputs.at(0));
  check_list("all_to_all", outputs, inputs[0]);
  check_parts("all_to_all", outputs[rank_], inputs[rank_], 1);
  return issue(OpType::ALLTOALL, outputs, [&](Work& work) {
    work.add(communicator_.start(all_to_all(counts_in(inputs), counts_in(outputs)), joined(inputs)),
             into_each(outputs, counts_in(outputs)));
  });
}

Dims ProcessGroup::counts_of(const at::Tensor& tensor, const Dims& splits) const {
  TORCH_CHECK_VALUE(tensor.dim() > 0, "all_to_all cannot split a tensor with no dimensions");
  const int64_t rows = tensor.size(0);
  Dims counts = splits.empty() ? Dims(size_, rows / size_) : splits;
  TORCH_CHECK_VALUE(std::ssize(counts) == size_ && std::ranges::min(counts) >= 0 &&
                        std::reduce(counts.begin(), counts.end()) == rows,
                    "all_to_all cannot split ", rows, " rows among ", size_, " ranks ",
                    splits.empty() ? "evenly" : str("as ", splits));
  for (int64_t& count : counts) count *= rows > 0 ? count_of(tensor) / rows : 0;
  return counts;
}

Handle ProcessGroup::alltoall_base(at::Tensor& output, at::Tensor& input, Dims& output_splits,
                                   Dims& input_splits, const c10d::AllToAllOptions& /*options*/) {
  check_alike("all_to_all", output, input);
  const Collective collective =
      all_to_all(counts_of(input, input_splits), counts_of(output, output_splits));
  TORCH_CHECK_VALUE(collective.sent[rank_] == collective.received[rank_],
                    "all_to_all sends this rank ", collective.sent[rank_],
                    " of its own elements, and expects ", collective.received[rank_]);
  return issue(OpType::ALLTOALL_BASE, {output}, [&](Work& work) {
    work.add(communicator_.start(collective, as_real(input)), into(output));
  });
}

Handle ProcessGroup::transfer(Collective collective, const Tensors& tensors) {
  TORCH_CHECK_VALUE(collective.peer != rank_ && size_ > 1, "A rank cannot send to itself.");
  TORCH_CHECK_VALUE(collective.tag >= 0 && collective.tag <= Collective::kMaxTag,
                    "A tag must be from 0 to ", Collective::kMaxTag, ", but is ", collective.tag);
  const bool sends = collective.kind == Kind::kSend;
  collective.name = "a message";
  return issue(sends ? OpType::SEND : OpType::RECV, tensors, [&](Work& work) {
    const at::Tensor& tensor = only(tensors);
    // Later ops would wait behind a queued copy, and the sender may be waiting for one of those.
    const bool takes_a_copy = !aten::on_device(tensor) || !aten::fills_storage(tensor) ||
                              !tensor.is_contiguous() || tensor.is_complex() || tensor.is_neg();
    work.add(communicator_.start(collective, as_real(tensor)), sends ? nullptr : into(tensor),
             takes_a_copy);
  });
}

Handle ProcessGroup::send(Tensors& tensors, int destination, int tag) {
  check_rank(destination);
  return transfer({.kind = Kind::kSend, .peer = destination, .tag = tag}, tensors);
}

Handle ProcessGroup::recv(Tensors& tensors, int source, int tag) {
  check_rank(source);
  return transfer({.kind = Kind::kReceive, .peer = source, .tag = tag}, tensors);
}

Handle ProcessGroup::recvAnysource(Tensors& tensors, int tag) {
  return transfer({.kind = Kind::kReceive, .peer = Collective::kAnyRank, .tag = tag}, tensors);
}

}  // namespace torus::distributed
