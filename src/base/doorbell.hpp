#pragma once

#include <memory>
#include <vector>

#include "base/clock.hpp"
#include "base/fd.hpp"

namespace roost {

// Wakes one thread, which may be waiting for several things at once. It is a descriptor so that a
// foreign event loop can wait for it too. A ring says only "look again".
class Doorbell : public std::enable_shared_from_this<Doorbell> {
 public:
  Doorbell();

  void ring() const;  // Any thread.
  // Returns at a ring since the last wait, at the timeout, or when a signal arrives.
  void wait(Duration timeout) const;
  int descriptor() const { return event_.get(); }

 private:
  Fd event_;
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
