#include "distributed/communicator.h"

#include <ATen/ops/empty.h>

#include "aten/backend.h"
#include "aten/capture.h"
#include "aten/compiled_call.h"
#include "aten/dtypes.h"
#include "aten/errors.h"
#include "aten/origin.h"
#include "aten/padding.h"
#include "aten/storage.h"
#include "aten/tape.h"
#include "distributed/rehearsal.h"
#include "ir/shape.h"
#include "ops/strides.h"

namespace torus::distributed {
namespace {

using collectives::Collective;
using collectives::Request;
using Kind = Collective::Kind;

engine::Device& engine_of(const at::Tensor& tensor) {
  return aten::runtime().device(tensor.device().index());
}

engine::Hold record(engine::Device& device, engine::Op op, engine::Hold input) {
  const aten::Origin origin = aten::Origin::current();
  engine::Hold result(std::make_shared<engine::Value>(op.fragment->results[0]));
  op.inputs.push_back(std::move(input));
  op.outputs.push_back(result.ref());
  op.site = origin.site;
  if (const auto* compiled = aten::CompiledCall::current()) op.region = compiled->region();
  if (auto* recorder = aten::Tape::Recorder::current()) {
    recorder->add(op, {.inputs = {0}}, aten::current_device());
  }
  device.record(std::move(op), aten::switches().mode, origin.phase);
  return result;
}

/// A buffer with the elements of `tensor` in row-major order. Ranks may hold equal tensors in
/// different shapes, so a program that they share needs it to be `exactly` of `type`.
engine::Hold operand_of(const at::Tensor& tensor, const Type& type, bool exactly) {
  const bool is_plain = tensor.is_contiguous() && aten::fills_storage(tensor) && !tensor.is_neg();
  const at::Tensor dense = is_plain ? tensor : tensor.clone(c10::MemoryFormat::Contiguous);
  engine::Hold value = aten::unpadded(tensor.device().index(), aten::value_of(dense));
  if (!value->fill() && (!exactly || *value->type() == type)) return value;

  ir::Builder builder;
  const ops::Access access(aten::view_of(dense), *value->type());
  const ir::Value elements = access.read(builder.parameter(*value->type(), 0), {});
  auto fragment = std::make_shared<ir::Fragment>(
      "c10d::operand", builder.finish({ir::reshape(elements, type.dims)}));
  fragment->operands = {type};
  return record(engine_of(tensor), {.fragment = std::move(fragment)}, std::move(value));
}

at::Tensor tensor_with(engine::Hold value, const at::Tensor& like) {
  const Type& type = *value->type();
  at::Tensor tensor(aten::make_tensor(aten::make_storage(like.device().index(), type.bytes()),
                                      like.scalar_type(), type.dims,
                                      ops::contiguous_strides(type.dims)));
  aten::contents_of(tensor).set(std::move(value));
  return tensor;
}

std::shared_ptr<Request> request_for(Collective collective) {
  auto request = std::make_shared<Request>();
  request->collective = std::move(collective);
  request->site = aten::Origin::current().site;
  return request;
}

}  // namespace

Started Communicator::start(Collective collective, const at::Tensor& tensor) const {
  TORCH_CHECK(tensor.layout() == c10::kStrided && (aten::on_device(tensor) || tensor.is_cpu()),
              "The backend tpu_dist takes dense tensors on the TPU or the CPU, but ",
              collective.name, " got a ", tensor.layout(), " one on ", tensor.device());
  if (group_->size() == 1) return {.result = tensor.reshape(-1)};
  if (aten::Capture::current() != nullptr) aten::refuse_capture();
  return aten::translating_errors([&] {
    collective.operand = {aten::dtype_of(tensor.scalar_type()), {tensor.numel()}};
    collective.is_on_host = tensor.is_cpu();
    if (!tensor.is_cpu() && stays_in_program(collective, tensor)) {
      return in_program(std::move(collective), tensor);
    }
    aten::Tape::Recorder::spoil();
    if (tensor.is_cpu()) return on_host(std::move(collective), tensor);
    return on_device(std::move(collective), tensor);
  });
}

Started Communicator::start_barrier(std::chrono::milliseconds timeout) const {
  if (group_->size() == 1 || group_->is_rehearsed()) return {};
  aten::Tape::Recorder::spoil();
  const auto request = request_for({.kind = Kind::kBarrier, .name = "barrier", .timeout = timeout});
  group_->start(request);
  return {request};
}

bool Communicator::stays_in_program(const Collective& collective, const at::Tensor& tensor) const {
  return collective.is_symmetric && world_ && world_->is_connected() && tensor.numel() > 0 &&
         aten::switches().mode >= engine::Mode::kFused && engine_of(tensor).is_in_lockstep();
}

// The operand keeps its shape where it can, which spares a TPU a relayout.
Started Communicator::in_program(Collective collective, const at::Tensor& tensor) const {
  const bool splits = collective.kind == Kind::kReduceScatter || collective.kind == Kind::kAllToAll;
  if (tensor.dim() > 0 && (!splits || tensor.size(0) % group_->size() == 0)) {
    collective.operand.dims = tensor.sizes().vec();
  }
  engine::Device& device = engine_of(tensor);
  engine::Op op = world_->joint_op(*group_, collective, aten::Origin::current().site, device);
  engine::Hold operand = operand_of(tensor, collective.operand, /*exactly=*/true);
  return {.result = tensor_with(record(device, std::move(op), std::move(operand)), tensor)};
}

Started Communicator::on_device(Collective collective, const at::Tensor& tensor) const {
  engine::Device& device = engine_of(tensor);
  const engine::Hold operand = collective.has_operand()
                                   ? operand_of(tensor, collective.operand, group_->is_connected())
                                   : engine::Hold();
  const auto type = std::make_shared<const Type>(collective.result(group_->size()));
  const engine::ValueRef value =
      type->elements() > 0 ? std::make_shared<engine::Value>(type) : nullptr;
  const auto request = request_for(std::move(collective));
  // Whatever can throw comes first, since an exchange that has begun must be ended.
  at::Tensor result =
      value ? tensor_with(engine::Hold(value), tensor) : at::empty({0}, tensor.options());
  if (group_->is_rehearsed()) {
    rehearse(request->collective, *group_, device, operand, value, request->site);
    return {.result = std::move(result)};
  }
  request->exchange = device.begin_exchange(operand, value, request->site);
  group_->start(request);
  // A transfer may be one of a batch, and wait for a later one.
  if (aten::switches().mode == engine::Mode::kDebug && !request->collective.is_transfer()) {
    request->exchange->finished()->wait();
    device.wait(0);
  }
  return {request, std::move(result)};
}

Started Communicator::on_host(Collective collective, const at::Tensor& tensor) const {
  if (group_->is_rehearsed()) return {.result = echo(collective, *group_, tensor)};
  const at::Tensor operand = collective.has_operand()
                                 ? tensor.clone(c10::MemoryFormat::Contiguous).view(-1)
                                 : at::empty({0}, tensor.options());
  const at::Tensor result =
      collective.is_in_place()
          ? operand
          : at::empty(collective.result(group_->size()).dims, tensor.options());
  const auto request = request_for(std::move(collective));
  request->operand = aten::bytes_of(operand);
  request->result = aten::bytes_of(result);
  request->owner =
      std::make_shared<std::pair<c10::Storage, c10::Storage>>(operand.storage(), result.storage());
  group_->start(request);
  return {request, result};
}

}  // namespace torus::distributed
