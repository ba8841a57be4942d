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
// one thread to another costs as much as sending it. It is thread-safe.
//
// This is the leader/followers pattern. One waiting thread at a time is the leader and reads for
// all. While there is no leader, the loop's thread reads.
class Pump {
 public:
  explicit Pump(EventLoop& loop);

  // `read` runs whenever the socket is readable, and never at the same time as another `read`. It
  // returns true if it has stopped in the middle of a message.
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
  // Returns false if it steps down for the others, having read a message that was not its own.
  bool lead(Doorbell& doorbell, Time deadline, int also);
  void resign();
  // Returns false if no socket was ready.
  bool read_ready(bool as_leader);

  bool sleep_and_read(Doorbell& doorbell, Duration timeout);
  bool read(const Events& events, int count, bool as_leader);
  void read_in_background();
  void pause_background_locked(Duration pause);
  void set_background_locked(bool on);

  EventLoop& loop_;
  Fd sockets_;  // The epoll set of all sockets.
  Fd gate_;     // A second epoll set, which watches the first while the loop's thread is to read.
  Watch gate_watch_;
  Fd wake_;  // An eventfd in `sockets_`, which the leader's doorbell writes to.
  bool answers_come_quickly_ = false;  // Only the leader uses it.

  std::mutex reading_;  // It is locked before `mutex_`.
  std::mutex mutex_;
  std::map<int, std::function<bool()>> readers_;  // Erasing from it needs both locks.
  bool led_ = false;
  bool in_the_middle_ = false;
  int followers_ = 0;
  bool background_ = false;
  bool background_due_ = false;
};

}  // namespace roost::net
