#pragma once

#include <sys/epoll.h>

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/doorbell.hpp"
#include "net/event_loop.hpp"

namespace roost::net {

// Lets the thread that waits for a message read the sockets itself, since handing a message from
// one thread to another costs as much as sending it. It is thread-safe.
//
// This is the leader/followers pattern. One waiting thread at a time is the leader and reads for
// all. While there is no leader, the loop's thread reads.
//
// A leader also polls the rings of the links that it has heard from. That ends before any thread
// sleeps on the sockets, since only those can wake it.
class Pump {
 public:
  // No two calls of any sources' functions run at the same time.
  class Source {
   public:
    Source() = default;
    Source(const Source&) = delete;
    Source& operator=(const Source&) = delete;
    virtual ~Source() = default;

    // Runs when the socket is readable. Returns true if it has stopped in the middle of a message.
    virtual bool read_socket() = 0;
    // Returns false if there is no ring.
    virtual bool start_polling() = 0;
    // These return whether they have read anything.
    virtual bool poll() = 0;
    virtual bool stop_polling() = 0;
  };

  // Waking a sleeping core costs more than a whole small call. So a leader whose last wait was
  // about as short as `max_spin` spins for that long before it sleeps, yielding to any thread that
  // wants the core.
  explicit Pump(EventLoop& loop, Duration max_spin = std::chrono::microseconds(100));

  void add(const Fd& socket, std::shared_ptr<Source> source);
  // Waits for the reads under way, so it must not be called from one.
  void remove(const Fd& socket);

  // Returns at a ring, the timeout or a signal, or once `also` is readable.
  void wait(Doorbell& doorbell, Duration timeout, int also = -1);
  // Like wait(), but it returns instead of sleeping. It is for a thread that expects a quick
  // answer.
  void spin(Doorbell& doorbell);
  // Counts the threads that wait by other means, so that the sockets are read promptly for them.
  void add_followers(int change);

 private:
  using Events = std::array<epoll_event, 64>;

  bool try_to_lead();
  // Returns false if it steps down for the others, having read a message that was not its own.
  bool lead(Doorbell& doorbell, Time deadline, int also);
  bool look_once(Time now, Time& yielded);
  void resign();
  // Returns false if no socket was ready.
  bool read_ready(bool as_leader);

  // These return whether they have read anything. The first returns null if it has no ring.
  std::optional<bool> poll_rings();
  bool stop_polling();

  bool sleep_and_read(Doorbell& doorbell, Duration timeout);
  bool read(const Events& events, int count, bool as_leader);
  void read_in_background();
  void pause_background_locked(Duration pause);
  void set_background_locked(bool on);

  EventLoop& loop_;
  Duration max_spin_;
  Fd sockets_;  // The epoll set of all sockets.
  Fd gate_;     // A second epoll set, which watches the first while the loop's thread is to read.
  Watch gate_watch_;
  Fd wake_;  // An eventfd in `sockets_`, which the leader's doorbell writes to.
  // Only the leader uses these two.
  bool answers_come_quickly_ = false;
  Time sockets_read_;

  std::mutex reading_;           // It is locked before `mutex_`.
  std::vector<Source*> polled_;  // `reading_` guards it.
  std::mutex mutex_;
  std::map<int, std::shared_ptr<Source>> sources_;  // Erasing from it needs both locks.
  bool led_ = false;
  bool may_be_polling_ = false;
  bool in_the_middle_ = false;
  int followers_ = 0;
  bool background_ = false;
  bool background_due_ = false;
};

}  // namespace roost::net
