#include "aten/backward.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <map>

#include "aten/backend.h"
#include "aten/storage.h"

namespace torus::aten {
namespace {

using engine::Strand;
using engine::StrandRef;
using torch::autograd::AccumulateGrad;

struct Employers {
  std::mutex mutex;
  /// By PyTorch's number for a thread, which each autograd node has.
  std::map<uint64_t, std::weak_ptr<Strand>> of_threads;
  /// By graph task, which owns the entry through its last callback.
  std::map<int, std::weak_ptr<const StrandRef>> of_passes;
};

Employers& employers() {
  static auto& instance = *new Employers();
  return instance;
}

bool enrol_this_thread() {
  const std::lock_guard lock(employers().mutex);
  std::erase_if(employers().of_threads, [](const auto& entry) { return entry.second.expired(); });
  employers().of_threads[at::RecordFunction::currentThreadId()] = Strand::of_this_thread();
  return true;
}

// On the CPU the pass would not have run. A gradient that was there before has kept its contents.
void drop_lost_gradients() {
  for (torch::autograd::Node* node : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
    const auto* leaf = dynamic_cast<const AccumulateGrad*>(node);
    if (leaf == nullptr) continue;
    at::Tensor& gradient = leaf->variable.mutable_grad();
    const bool is_ours = gradient.defined() && on_device(gradient) && gradient.has_storage() &&
                         !gradient.key_set().has(c10::DispatchKey::Python);
    if (is_ours &&
        runtime().device(gradient.device().index()).is_lost(contents_of(gradient).get())) {
      gradient.reset();
    }
  }
}

void end_backward_pass() {
  if (switches().mode == engine::Mode::kLazy) return;
  try {
    confirm_all();
  } catch (const c10::Error&) {
    drop_lost_gradients();
    throw;
  }
}

StrandRef employer_of(int pass, const StrandRef& latest) {
  Employers& known = employers();
  std::unique_lock lock(known.mutex);
  if (const auto employer = known.of_passes[pass].lock()) return *employer;

  // The nodes of a nested pass were made on this thread, while it worked for the outer one.
  StrandRef strand = latest ? latest : Strand::of_this_thread();
  if (const auto node = torch::autograd::get_current_node()) {
    const auto found = known.of_threads.find(node->thread_id());
    if (StrandRef maker = found != known.of_threads.end() ? found->second.lock() : nullptr) {
      strand = std::move(maker);
    }
  }
  std::erase_if(known.of_passes, [](const auto& entry) { return entry.second.expired(); });
  const auto employer = std::make_shared<const StrandRef>(strand);
  known.of_passes[pass] = employer;
  lock.unlock();

  // Queued again when its turn comes, so that those of DDP and FSDP go first.
  torch::autograd::Engine& autograd = torch::autograd::Engine::get_default_engine();
  autograd.queue_callback([employer, &autograd] { autograd.queue_callback(end_backward_pass); });
  return strand;
}

}  // namespace

const StrandRef* employer_of_backward() {
  const int pass = torch::autograd::get_current_graph_task_id();
  if (pass < 0) {
    [[maybe_unused]] thread_local const bool enrolled = enrol_this_thread();
    return nullptr;
  }
  thread_local int latest_pass = -1;
  thread_local StrandRef latest;
  if (pass != latest_pass) {
    latest = employer_of(pass, latest);
    latest_pass = pass;
  }
  return &latest;
}

bool is_accumulating_gradient() {
  const auto node = torch::autograd::get_current_node();
  return dynamic_cast<const AccumulateGrad*>(node.get()) != nullptr;
}

}  // namespace torus::aten
