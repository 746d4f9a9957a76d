#include "collectives/on_devices.h"

#include <bit>
#include <numeric>

#include "collectives/order.h"
#include "ir/shape.h"
#include "pjrt/compile_options.h"

namespace torus::collectives {
namespace {

using namespace ir;  // NOLINT(google-build-using-namespace)
using engine::Exchange;

pjrt::Execution run_alone(Exchange& exchange, const std::string& name, Builder& builder,
                          Value result, const std::vector<PJRT_Buffer*>& arguments) {
  auto fragment = std::make_shared<Fragment>(name, builder.finish({result}));
  for (const TypeRef& type : fragment->parameters) fragment->operands.push_back(*type);
  return exchange.execute(*exchange.load(std::move(fragment), ""), arguments);
}

pjrt::Buffer zeros(Exchange& exchange, const Type& type) {
  Builder builder;
  return std::move(
      run_alone(exchange, "c10d::zeros", builder, full(builder, type, 0), {}).outputs[0]);
}

/// Where each rank's chunk begins in a flat tensor. It is data, so that splits compile nothing.
class Starts {
 public:
  Starts(Exchange& exchange, Builder& builder, const Dims& sizes)
      : table_(builder.parameter({DType::kI64, {std::ssize(sizes)}}, 1)) {
    Dims starts(sizes.size());
    std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), int64_t{0});
    buffer_ = exchange.upload(table_.type(), starts.data());
  }
  Value operator[](int64_t rank) const { return reshape(narrow(table_, 0, rank, 1), {}); }
  PJRT_Buffer* buffer() const { return buffer_.get(); }

 private:
  Value table_;
  pjrt::Buffer buffer_;
};

/// Gives each rank's chunk `room` elements, of which those past its end are never looked at.
pjrt::Buffer spread(Exchange& exchange, const Collective& uneven, int64_t room) {
  Builder builder;
  const Value flat = pad_axis(builder.parameter(uneven.operand, 0), 0, 0, room);
  const Starts starts(exchange, builder, uneven.sent);
  Values chunks;
  for (int64_t rank = 0; rank < std::ssize(uneven.sent); ++rank) {
    chunks.push_back(dynamic_slice(flat, {starts[rank]}, {room}));
  }
  return std::move(run_alone(exchange, "c10d::spread", builder, concatenate(chunks, 0),
                             {exchange.operand()->buffer().get(), starts.buffer()})
                       .outputs[0]);
}

/// The inverse of `spread`. Each chunk overwrites the unused end of the one before it.
pjrt::Execution pack(Exchange& exchange, const Collective& uneven, int64_t room,
                     const pjrt::Buffer& chunks) {
  const int64_t size = std::ssize(uneven.received);
  const Type result = uneven.result(size);
  Builder builder;
  const Value all = builder.parameter({result.dtype, {size * room}}, 0);
  const Starts starts(exchange, builder, uneven.received);
  Value flat = full(builder, {result.dtype, {result.elements() + room}}, 0);
  for (int64_t rank = 0; rank < size; ++rank) {
    flat = update_slice(flat, narrow(all, 0, rank * room, room), {starts[rank]});
  }
  return run_alone(exchange, "c10d::pack", builder, narrow(flat, 0, 0, result.elements()),
                   {chunks.get(), starts.buffer()});
}

}  // namespace

void launch_in_order(Meeting& meeting, int64_t device, std::string_view terms,
                     const std::optional<Error>& problem,
                     const std::function<void(int32_t)>& execute) {
  Order::Place place(Order::of(device), device);
  place.wait_for_turn(meeting.agree(terms, problem, {}, {place.time(), 0})[0]);
  execute(place.launch_id());
}

void run_on_devices(const Collective& collective, Chunks chunks, const Dims& devices,
                    Meeting& meeting, Exchange& exchange) {
  // XLA's all-to-all is even. A power of two keeps the number of its programs small.
  const bool uneven = chunks.largest != chunks.smallest;
  const auto room = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(chunks.largest)));
  Collective even = collective;
  if (uneven) even.operand.dims = {std::ssize(devices) * room};

  engine::ProgramRef program;
  pjrt::Buffer made;
  std::optional<Error> problem;
  try {
    program = exchange.load(even.lower({axes_between(0, std::ssize(devices))}),
                            pjrt::encode_replicas(devices));
    if (!collective.has_operand()) {
      made = zeros(exchange, even.operand);
    } else if (uneven) {
      made = spread(exchange, collective, room);
    }
  } catch (const std::exception& exception) {
    problem = as_error(exception);
  }

  // Those launches may have waited for the device, which no rank may do while it holds a place.
  if (uneven || collective.is_transfer()) meeting.agree("", problem);

  pjrt::Execution execution;
  launch_in_order(meeting, exchange.device_id(), "", problem, [&](int32_t launch_id) {
    execution =
        exchange.execute(*program, {(made ? made : exchange.operand()->buffer()).get()}, launch_id);
  });
  if (uneven && collective.result(std::ssize(devices)).elements() > 0) {
    execution = pack(exchange, collective, room, execution.outputs[0]);
  }
  exchange.deliver(std::move(execution.outputs[0]), std::move(execution.done));
}

}  // namespace torus::collectives
