#pragma once

#include <sys/epoll.h>

#include <array>
#include <functional>
#include <map>
#include <mutex>

#include "base/doorbell.hpp"
#include "net/event_loop.hpp"

namespace roost::net {

// Lets the thread that waits for a message read the sockets itself, since handing a message from
// thread to thread costs as much as sending it. One waiting thread at a time is the *leader* and
// reads for all. While there is none, the loop's thread does. Any thread.
class Pump {
 public:
  explicit Pump(EventLoop& loop);

  // `read` runs whenever the socket is readable, and never beside another `read`. It returns true
  // if it has stopped in the middle of something.
  void add(const Fd& socket, std::function<bool()> read);
  // Waits for the reads under way, so it must not be called from one.
  void remove(const Fd& socket);

  // Returns at a ring, the timeout or a signal, or once `also` is readable.
  void wait(Doorbell& doorbell, Duration timeout, int also = -1);
  // Counts the threads that wait by other means, so that the sockets are read promptly for them.
  void add_followers(int change);

 private:
  using Events = std::array<epoll_event, 64>;

  bool try_to_lead();
  // False if it gives way to the others, having read a message that was not its own.
  bool lead(Doorbell& doorbell, Time deadline, int also);
  void resign();
  // False if no socket was ready.
  bool read_ready(bool as_leader);

  bool sleep_and_read(Doorbell& doorbell, Duration timeout);
  bool read(const Events& events, int count, bool as_leader);
  void read_in_background();
  void pause_background_locked(Duration pause);
  void set_background_locked(bool on);

  EventLoop& loop_;
  Fd sockets_;  // An epoll set.
  Fd gate_;     // Another, which holds the first while the loop's thread is to read.
  Watch gate_watch_;
  Fd wake_;                            // In the first set, for the leader's doorbell.
  bool answers_come_quickly_ = false;  // Leader only.

  std::mutex reading_;  // Taken before `mutex_`.
  std::mutex mutex_;
  std::map<int, std::function<bool()>> readers_;  // Erased from only under both locks.
  bool led_ = false;
  bool in_the_middle_ = false;
  int followers_ = 0;
  bool background_ = false;
  bool background_due_ = false;
};

}  // namespace roost::net
