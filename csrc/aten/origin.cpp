#include "aten/origin.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <array>

#include "aten/backend.h"

namespace torus::aten {
namespace {

thread_local const Origin* foreach_origin = nullptr;

// Backward has no Python frames, so an op there takes the line that made its autograd node. Each
// slot holds the low half of a node's sequence number, and a site.
std::atomic<uint64_t>& line_slot(uint32_t sequence_number) {
  static std::array<std::atomic<uint64_t>, 1 << 16> slots;
  return slots[sequence_number % slots.size()];
}

void remember_line(engine::Site site) {
  // Autograd has made this op's node, if it has one, just before calling us.
  const auto number = static_cast<uint32_t>(at::sequence_number::peek() - 1);
  std::atomic<uint64_t>& slot = line_slot(number);
  const uint64_t held = slot.load(std::memory_order_relaxed);
  if (held == 0 || held >> 32 != number) {
    slot.store(uint64_t{number} << 32 | site.id, std::memory_order_relaxed);
  }
}

engine::Site line_of_running_node() {
  const auto node = torch::autograd::get_current_node();
  if (!node) return {.backward = true};
  const auto number = static_cast<uint32_t>(node->sequence_nr());
  const uint64_t held = line_slot(number).load(std::memory_order_relaxed);
  return {.id = held >> 32 == number ? static_cast<uint32_t>(held) : 0, .backward = true};
}

}  // namespace

Origin Origin::current() {
  if (foreach_origin != nullptr) return *foreach_origin;
  const int phase = torch::autograd::get_current_graph_task_id();
  if (phase >= 0) return {line_of_running_node(), phase};
  const engine::Site site = host().calling_line();
  remember_line(site);
  return {site};
}

bool in_backward() { return torch::autograd::get_current_graph_task_id() >= 0; }

ForeachScope::ForeachScope() : origin_(Origin::current()), outer_(foreach_origin) {
  static std::atomic<uint64_t> calls = 0;
  if (outer_ == nullptr) origin_.foreach_call = ++calls;
  foreach_origin = &origin_;
}

ForeachScope::~ForeachScope() { foreach_origin = outer_; }

}  // namespace torus::aten
