#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/clock.hpp"
#include "base/fd.hpp"

namespace roost {

// Wakes one thread, which may be waiting for several things at once. A ring says only "look again",
// and costs a system call only while that thread sleeps.
class Doorbell : public std::enable_shared_from_this<Doorbell> {
 public:
  Doorbell();

  void ring();  // Any thread.

  // Sleeps until a ring since the last wait, the timeout, or a signal, or until one of the other
  // descriptors is readable. A negative one is ignored.
  struct Woken {
    bool by_first = false;
    bool otherwise = false;
  };
  Woken wait(Duration timeout, int first = -1, int second = -1);
  bool take_ring() { return state_.exchange(State::awake) == State::rung; }

  // For a foreign event loop: the next ring makes descriptor() readable. Call it again each time.
  void listen();
  int descriptor() const { return event_.get(); }

 private:
  enum class State : std::uint8_t { awake, asleep, rung };

  void clear_event() const;

  Fd event_;
  std::atomic<State> state_ = State::awake;
};

// The doorbells to ring when something changes. The holder provides the locking.
class Subscribers {
 public:
  void add(const std::shared_ptr<Doorbell>& doorbell);
  void ring() const;

 private:
  std::vector<std::weak_ptr<Doorbell>> doorbells_;
};

}  // namespace roost
