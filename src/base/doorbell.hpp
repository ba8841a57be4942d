#pragma once

#include <atomic>

#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "base/clock.hpp"
#include "base/fd.hpp"

namespace roost {

// Wakes one thread, which may be waiting for several things at once. A ring only means that the
// thread should check again, and costs a system call only while the thread sleeps.
class Doorbell : public std::enable_shared_from_this<Doorbell> {
 public:
  Doorbell();

  // It may be called from any thread. A tag says what has changed, which helps a thread that waits
  // for very many things.
  void ring(std::uint64_t tag = 0);
  // Returns the tags since the last call. Tags are recorded only once this has first been called.
  std::vector<std::uint64_t> take_tags();

  // Sleeps until a ring, the timeout or a signal, or until `first` or `second` is readable. A ring
  // since the last wait counts, and a negative descriptor is ignored. Returns true if only `first`
  // woke it.
  bool wait(Duration timeout, int first = -1, int second = -1);
  bool take_ring() { return state_.exchange(awake) == rung; }
  // For a thread that is about to sleep by other means: makes rings write to this eventfd, until
  // take_ring() is called. Returns false if there has already been a ring.
  bool sleep_on(const Fd& event);

  // For another event loop, such as asyncio's: makes the next ring turn descriptor() readable. It
  // has to be called again after each ring.
  void listen();
  int descriptor() const { return event_.get(); }

 private:
  static constexpr int awake = -1;
  static constexpr int rung = -2;

  std::atomic<bool> keeps_tags_ = false;
  std::mutex tags_mutex_;
  std::vector<std::uint64_t> tags_;
  Fd event_;
  // It is `awake`, `rung`, or the eventfd that the thread sleeps on.
  std::atomic<int> state_ = awake;
};

Fd create_event();
void clear_event(const Fd& event);

// The doorbells to ring when something changes. Its owner has to provide the locking.
class Subscribers {
 public:
  void add(const std::shared_ptr<Doorbell>& doorbell);
  void ring(std::uint64_t tag = 0) const;

 private:
  std::vector<std::weak_ptr<Doorbell>> doorbells_;
};

}  // namespace roost
