#include "ops/control_flow.h"

#include <map>
#include <mutex>

#include "ir/loop.h"
#include "ir/shape.h"

namespace torus::ops {

using namespace ir;

namespace {

struct Subprograms {
  /// Beyond this many, those that are not in use are forgotten. No number is given twice.
  static constexpr size_t kRemembered = 4096;

  std::mutex mutex;
  int64_t count = 0;
  std::map<Digest, int64_t> numbers;
  std::map<int64_t, std::weak_ptr<const Subprogram>> by_number;
};

Subprograms& subprograms() {
  static auto& all = *new Subprograms();
  return all;
}

Values part(const Values& values, int64_t first, int64_t last) {
  return {values.begin() + first, values.begin() + last};
}

Values operator+(Values first, const Values& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// A subprogram within an op, whose checks become the op's.
class Callee {
 public:
  Callee(int64_t number, FirstFailure& failures) {
    const std::lock_guard lock(subprograms().mutex);
    subprogram_ = subprograms().by_number.at(number).lock();
    first_check_ = failures.add(subprogram_->checks);
  }

  Values operator()(const Values& arguments, Value& status) const {
    Values results = status.builder().splice(subprogram_->graph, arguments);
    if (subprogram_->checks.empty()) return results;
    status = FirstFailure::merge(status, results.back(), first_check_);
    results.pop_back();
    return results;
  }

  std::vector<Type> result_types() const {
    std::vector<Type> types;
    for (const Use use : subprogram_->graph.results)
      types.push_back(subprogram_->graph.type_of(use));
    if (!subprogram_->checks.empty()) types.pop_back();
    return types;
  }

 private:
  std::shared_ptr<const Subprogram> subprogram_;
  int64_t first_check_;
};

/// Takes the status off the end of `state`, and raises what it holds.
Values raising(Call& call, const FirstFailure& failures, Values state) {
  const Value status = state.back();
  int number = 0;
  for (const Check& check : failures.checks()) {
    call.check(eq(narrow(status, 0, 0, 1), ++number), check.kind, check.message,
               narrow(status, 0, 1, 1));
  }
  state.pop_back();
  return state;
}

Value as_flag(Value x) { return reshape(convert(x, DType::kBool), {}); }

// Each branch is a loop that runs once or not at all.
Values branch(Call& call, const Values& tensors, int64_t if_true, int64_t if_false) {
  FirstFailure failures;
  const std::array bodies{Callee(if_true, failures), Callee(if_false, failures)};
  const Values operands = part(tensors, 1, std::ssize(tensors));
  Values state;
  for (const Type& type : bodies[0].result_types()) state.push_back(full(call.builder, type, 0));
  state.push_back(FirstFailure::none(call.builder));

  Value taken = as_flag(tensors[0]);
  for (const Callee& body : bodies) {
    state = Builder::loop(Values{taken} + state, [&](const Values& current) {
      Value status = current.back();
      const Values results = body(operands, status);
      return Values{~current[0]} + results + Values{status};
    });
    state.erase(state.begin());
    taken = ~taken;
  }
  return raising(call, failures, state);
}

Values repeat(Call& call, const Values& tensors, int64_t carried, int64_t condition, int64_t step) {
  FirstFailure failures;
  const Callee goes_on(condition, failures);
  const Callee body(step, failures);
  const Values constant = part(tensors, carried, std::ssize(tensors));
  const auto state_of = [&](const Values& values, Value status) {
    const Value flag = as_flag(goes_on(values + constant, status)[0]);
    // A loop whose check has failed may never end by itself.
    return Values{flag & as_flag(eq(narrow(status, 0, 0, 1), 0))} + values + Values{status};
  };
  const Values state =
      Builder::loop(state_of(part(tensors, 0, carried), FirstFailure::none(call.builder)),
                    [&](const Values& current) {
                      Value status = current.back();
                      const Values next = body(part(current, 1, 1 + carried) + constant, status);
                      return state_of(next, status);
                    });
  return raising(call, failures, part(state, 1, std::ssize(state)));
}

Values scan_rows(Call& call, const Values& tensors, int64_t carried, int64_t scanned,
                 int64_t step) {
  FirstFailure failures;
  const Callee body(step, failures);
  const int64_t length = tensors.at(carried).dim(0);
  Values state = part(tensors, 0, carried);
  const std::vector<Type> types = body.result_types();
  for (size_t i = carried; i < types.size(); ++i) {
    state.push_back(full(call.builder, {types[i].dtype, joined({length}, types[i].dims)}, 0));
  }
  state.push_back(FirstFailure::none(call.builder));

  state = loop_times(length, state, [&](Value row, const Values& current) {
    Values arguments = part(current, 0, carried) + part(tensors, carried, std::ssize(tensors));
    for (int64_t i = carried; i < carried + scanned; ++i) {
      arguments[i] = squeeze(slice_at(arguments[i], 0, row), 0);
    }
    Value status = current.back();
    Values next = body(arguments, status);
    for (size_t i = carried; i < next.size(); ++i) {
      next[i] = update_at(current[i], 0, row, unsqueeze(next[i], 0));
    }
    return next + Values{status};
  });
  return raising(call, failures, state);
}

}  // namespace

SubprogramHandle::SubprogramHandle(Subprogram subprogram) {
  std::string identity = Fragment("", subprogram.graph).text;
  for (const Check& check : subprogram.checks) {
    identity += str(static_cast<int>(check.kind), ' ', check.message.size(), ' ', check.message);
  }

  Subprograms& all = subprograms();
  const std::lock_guard lock(all.mutex);
  if (all.numbers.size() >= Subprograms::kRemembered) {
    std::erase_if(all.numbers,
                  [&](const auto& entry) { return !all.by_number.contains(entry.second); });
  }
  number_ = all.numbers.try_emplace(Digest::of(identity), ++all.count).first->second;
  std::weak_ptr<const Subprogram>& entry = all.by_number[number_];
  subprogram_ = entry.lock();
  if (!subprogram_) entry = subprogram_ = std::make_shared<const Subprogram>(std::move(subprogram));
}

SubprogramHandle::~SubprogramHandle() {
  const std::lock_guard lock(subprograms().mutex);
  subprogram_.reset();
  std::erase_if(subprograms().by_number, [](const auto& entry) { return entry.second.expired(); });
}

Value FirstFailure::none(Builder& builder) { return full(builder, status_type(), 0); }

int64_t FirstFailure::add(const std::vector<Check>& checks) {
  checks_.insert(checks_.end(), checks.begin(), checks.end());
  return std::ssize(checks_) - std::ssize(checks);
}

Value FirstFailure::merge(Value status, Value next, int64_t first) {
  const Value number = narrow(next, 0, 0, 1);
  const Value renumbered = concatenate(
      {select(eq(number, 0), 0, number + static_cast<double>(first)), narrow(next, 0, 1, 1)}, 0);
  return select(ne(narrow(status, 0, 0, 1), 0), status, renumbered);
}

const Registry& control_flow_lowerings() {
  static const auto& lowerings = *new auto([] {
    Registry ops;
    ops.add("cond", branch).complex();
    ops.add("while_loop", repeat).complex();
    ops.add("scan", scan_rows).complex();
    return ops;
  }());
  return lowerings;
}

}  // namespace torus::ops
