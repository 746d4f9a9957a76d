#include "engine/strand.h"

#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <vector>

#include "base/spin_lock.h"

namespace torus::engine {

class Strand::Lease {
 public:
  Lease() {
    const std::lock_guard lock(mutex);
    const auto slot = static_cast<uint32_t>(std::ranges::find(taken(), false) - taken().begin());
    if (slot == taken().size()) taken().push_back(false);
    taken()[slot] = true;
    strand_ = std::make_shared<Strand>(slot, gettid() == getpid());
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() {
    const std::lock_guard lock(mutex);
    strand_->has_ended_ = true;
    taken()[strand_->slot_] = false;
  }

  const StrandRef& strand() const { return strand_; }

 private:
  // Never destroyed, since threads may end after `main` has.
  static std::vector<bool>& taken() {
    static auto& slots = *new std::vector<bool>();
    return slots;
  }

  static inline SpinLock mutex;
  StrandRef strand_;
};

const StrandRef& Strand::of_this_thread() {
  thread_local const Lease lease;
  return lease.strand();
}

const StrandRef& Strand::current() {
  const StrandRef* employer = find_employer != nullptr ? find_employer() : nullptr;
  return employer != nullptr ? *employer : of_this_thread();
}

}  // namespace torus::engine
