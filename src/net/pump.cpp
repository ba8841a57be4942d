#include "net/pump.hpp"

#include <sys/epoll.h>

#include <array>
#include <span>
#include <utility>

#include "base/error.hpp"

namespace roost::net {
namespace {

// A leader that leaves is mostly back within microseconds. Unless others are waiting, the loop's
// thread stays out for this long, or it would wake for messages that the leader is about to read.
constexpr Duration wait_for_leader = std::chrono::milliseconds(5);

Fd create_set() { return Fd::checked(::epoll_create1(EPOLL_CLOEXEC), "create an epoll set"); }

void control(const Fd& set, int operation, const Fd& member, std::uint32_t events) {
  epoll_event event{.events = events, .data = {.fd = member.get()}};
  if (::epoll_ctl(set.get(), operation, member.get(), &event) != 0) {
    throw system_error("watch a socket");
  }
}

}  // namespace

Pump::Pump(EventLoop& loop)
    : loop_(loop), sockets_(create_set()), gate_(create_set()), gate_watch_(loop, gate_) {
  control(gate_, EPOLL_CTL_ADD, sockets_, 0);
  set_background_locked(true);
  loop_.post([this] { read_in_background(); });
}

void Pump::add(const Fd& socket, std::function<void()> read) {
  const std::scoped_lock lock(mutex_);
  control(sockets_, EPOLL_CTL_ADD, socket, EPOLLIN);
  readers_[socket.get()] = std::move(read);
}

void Pump::remove(const Fd& socket) {
  const std::scoped_lock reading(reading_);
  const std::scoped_lock lock(mutex_);
  ::epoll_ctl(sockets_.get(), EPOLL_CTL_DEL, socket.get(), nullptr);
  readers_.erase(socket.get());
}

void Pump::wait(Doorbell& doorbell, Duration timeout, int also) {
  if (doorbell.take_ring()) return;
  const Time deadline = Clock::now() + timeout;
  if (try_to_lead()) {
    const bool over = lead(doorbell, deadline, also);
    resign();
    if (over) return;
  }
  add_followers(1);
  doorbell.wait(deadline - Clock::now(), also);
  add_followers(-1);
}

void Pump::add_followers(int change) {
  const std::scoped_lock lock(mutex_);
  followers_ += change;
  if (change > 0 && !led_) set_background_locked(true);
}

bool Pump::try_to_lead() {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(led_, true)) return false;
  set_background_locked(false);
  return true;
}

bool Pump::lead(Doorbell& doorbell, Time deadline, int also) {
  for (;;) {
    const auto woken = doorbell.wait(deadline - Clock::now(), sockets_.get(), also);
    if (woken.by_first) read_ready();
    if (doorbell.take_ring() || woken.otherwise || Clock::now() >= deadline) return true;
    const std::scoped_lock lock(mutex_);
    if (followers_ > 0) return false;
  }
}

void Pump::resign() {
  const std::scoped_lock lock(mutex_);
  led_ = false;
  if (followers_ > 0) {
    set_background_locked(true);
  } else if (!std::exchange(background_due_, true)) {
    loop_.after(wait_for_leader, [this] {
      const std::scoped_lock later(mutex_);
      background_due_ = false;
      set_background_locked(!led_);
    });
  }
}

void Pump::read_ready() {
  const std::scoped_lock reading(reading_);
  std::array<epoll_event, 64> events;  // NOLINT(*-member-init): epoll_wait fills it.
  const int count = ::epoll_wait(sockets_.get(), events.data(), events.size(), 0);
  for (const epoll_event& event : std::span(events).first(count < 0 ? 0U : unsigned(count))) {
    std::unique_lock lock(mutex_);
    const auto& read = readers_.at(event.data.fd);
    lock.unlock();
    read();
  }
}

void Pump::read_in_background() {
  std::unique_lock lock(mutex_);
  const bool wanted = background_;
  lock.unlock();
  if (wanted) read_ready();
  gate_watch_.when_readable([this] { read_in_background(); });
}

void Pump::set_background_locked(bool on) {
  if (std::exchange(background_, on) == on) return;
  control(gate_, EPOLL_CTL_MOD, sockets_, on ? std::uint32_t{EPOLLIN} : 0);
}

}  // namespace roost::net
