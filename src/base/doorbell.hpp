#pragma once

#include <atomic>

#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "base/clock.hpp"
#include "base/fd.hpp"

namespace roost {

// Wakes one thread, which may be waiting for several things at once. A ring says only "look again",
// and costs a system call only while that thread sleeps.
class Doorbell : public std::enable_shared_from_this<Doorbell> {
 public:
  Doorbell();

  // Any thread. A tag says what has changed, for a thread that waits for very many things.
  void ring(std::uint64_t tag = 0);
  // Tags are kept from the first call of this on.
  std::vector<std::uint64_t> take_tags();

  // Sleeps until a ring since the last wait, the timeout, or a signal, or until one of the other
  // descriptors is readable. A negative one is ignored. True if only `first` has woken it.
  bool wait(Duration timeout, int first = -1, int second = -1);
  bool take_ring() { return state_.exchange(awake) == rung; }
  // For a thread that is about to sleep by other means: until take_ring(), a ring writes to this
  // eventfd. False if there has been a ring already.
  bool sleep_on(const Fd& event);

  // For a foreign event loop: the next ring makes descriptor() readable. Call it again each time.
  void listen();
  int descriptor() const { return event_.get(); }

 private:
  static constexpr int awake = -1;
  static constexpr int rung = -2;

  std::atomic<bool> keeps_tags_ = false;
  std::mutex tags_mutex_;
  std::vector<std::uint64_t> tags_;
  Fd event_;
  std::atomic<int> state_ = awake;  // Or the eventfd that the thread sleeps on.
};

Fd create_event();
void clear_event(const Fd& event);

// The doorbells to ring when something changes. The holder provides the locking.
class Subscribers {
 public:
  void add(const std::shared_ptr<Doorbell>& doorbell);
  void ring(std::uint64_t tag = 0) const;

 private:
  std::vector<std::weak_ptr<Doorbell>> doorbells_;
};

}  // namespace roost
