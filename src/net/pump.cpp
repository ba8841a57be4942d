#include "net/pump.hpp"

#include <sched.h>

#include <algorithm>
#include <span>
#include <utility>

#include "base/error.hpp"

namespace roost::net {
namespace {

// A leader that leaves is mostly back within microseconds. So unless others are waiting, the loop's
// thread does not read for this long. It would otherwise wake for messages that the leader is about
// to read.
constexpr Duration wait_for_leader = std::chrono::milliseconds(5);
// While nobody waits, the loop's thread pauses between reads, so that replies come in batches.
constexpr Duration batching_pause = std::chrono::microseconds(500);

// A look at the sockets and a yield take as long as a message through a ring, so a leader that has
// rings does both only now and then.
constexpr Duration between_yields = std::chrono::microseconds(4);
constexpr Duration longest_without_sockets = std::chrono::microseconds(200);
constexpr std::size_t max_polled = 32;

Fd create_set() { return Fd::checked(::epoll_create1(EPOLL_CLOEXEC), "create an epoll set"); }

void control(const Fd& set, int operation, const Fd& member, std::uint32_t events) {
  epoll_event event{.events = events, .data = {.fd = member.get()}};
  if (::epoll_ctl(set.get(), operation, member.get(), &event) != 0) {
    throw system_error("watch a socket");
  }
}

}  // namespace

Pump::Pump(EventLoop& loop, Duration max_spin)
    : loop_(loop),
      max_spin_(max_spin),
      sockets_(create_set()),
      gate_(create_set()),
      gate_watch_(loop, gate_),
      wake_(create_event()) {
  control(sockets_, EPOLL_CTL_ADD, wake_, EPOLLIN);
  control(gate_, EPOLL_CTL_ADD, sockets_, 0);
  set_background_locked(true);
  loop_.post([this] { read_in_background(); });
}

void Pump::add(const Fd& socket, std::shared_ptr<Source> source) {
  const std::scoped_lock lock(mutex_);
  control(sockets_, EPOLL_CTL_ADD, socket, EPOLLIN);
  sources_[socket.get()] = std::move(source);
}

void Pump::remove(const Fd& socket) {
  const std::scoped_lock both(reading_, mutex_);
  ::epoll_ctl(sockets_.get(), EPOLL_CTL_DEL, socket.get(), nullptr);
  if (const auto source = sources_.extract(socket.get()))
    std::erase(polled_, source.mapped().get());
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

void Pump::spin(Doorbell& doorbell) {
  if (doorbell.take_ring() || !try_to_lead()) return;
  answers_come_quickly_ = true;
  lead(doorbell, Clock::now() + (max_spin_ / 2), -1);
  resign();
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
  const Time start = Clock::now();
  const Time spin_ends = answers_come_quickly_ ? std::min(deadline, start + max_spin_) : start;
  Time yielded = start;
  for (Time now = start;;) {
    bool has_read = false;
    if (now < spin_ends) {
      has_read = look_once(now, yielded);
    } else if (stop_polling()) {
      has_read = true;
    } else if (also < 0) {
      has_read = sleep_and_read(doorbell, deadline - now);
    } else if (doorbell.wait(deadline - now, sockets_.get(), also)) {
      read_ready(true);
      has_read = true;
    }
    const bool was_woken = now >= spin_ends && !has_read;
    now = Clock::now();
    answers_come_quickly_ = now - start < 2 * max_spin_;
    if (doorbell.take_ring() || was_woken || now >= deadline) return true;
    if (!has_read) continue;
    const std::scoped_lock lock(mutex_);
    if (followers_ > 0) return false;
  }
}

// Looks at the rings, and now and then at the sockets. Returns whether it has read anything.
bool Pump::look_once(Time now, Time& yielded) {
  const std::optional<bool> from_rings = poll_rings();
  bool has_read = from_rings.value_or(false);
  const bool is_due = !has_read && (!from_rings || now - yielded >= between_yields);
  if (is_due || now - sockets_read_ >= longest_without_sockets) {
    has_read = read_ready(true) || has_read;
    if (!has_read) ::sched_yield();
    yielded = sockets_read_ = Clock::now();
  }
  return has_read;
}

std::optional<bool> Pump::poll_rings() {
  const std::scoped_lock reading(reading_);
  if (polled_.empty()) return std::nullopt;
  bool has_read = false;
  for (Source* source : polled_) has_read = source->poll() || has_read;
  return has_read;
}

bool Pump::stop_polling() {
  const std::scoped_lock reading(reading_);
  bool has_read = false;
  for (Source* source : polled_) has_read = source->stop_polling() || has_read;
  polled_.clear();
  return has_read;
}

// Returns false if something other than a socket woke it.
bool Pump::sleep_and_read(Doorbell& doorbell, Duration timeout) {
  if (!doorbell.sleep_on(wake_)) return false;
  Events events;  // NOLINT(*-member-init): epoll_wait fills it.
  const int count =
      ::epoll_wait(sockets_.get(), events.data(), events.size(), poll_timeout(timeout));
  const bool rung = doorbell.take_ring();
  return read(events, count, true) && !rung;
}

void Pump::resign() {
  const std::scoped_lock lock(mutex_);
  led_ = false;
  pause_background_locked(wait_for_leader);
}

void Pump::pause_background_locked(Duration pause) {
  set_background_locked(followers_ > 0);
  if (followers_ > 0 || std::exchange(background_due_, true)) return;
  loop_.after(pause, [this] {
    const std::scoped_lock lock(mutex_);
    background_due_ = false;
    set_background_locked(!led_);
  });
}

bool Pump::read_ready(bool as_leader) {
  Events events;  // NOLINT(*-member-init): epoll_wait fills it.
  return read(events, ::epoll_wait(sockets_.get(), events.data(), events.size(), 0), as_leader);
}

bool Pump::read(const Events& events, int count, bool as_leader) {
  if (count <= 0) return false;
  const std::scoped_lock reading(reading_);
  for (const epoll_event& event : std::span(events).first(static_cast<std::size_t>(count))) {
    std::unique_lock lock(mutex_);
    // The loop's thread may get here late, and must not consume a wake-up that is meant for a new
    // leader.
    if (event.data.fd == wake_.get() && (as_leader || !led_)) clear_event(wake_);
    const auto found = sources_.find(event.data.fd);
    if (found == sources_.end()) continue;
    Source* const source = found->second.get();
    const bool is_to_poll = as_leader && answers_come_quickly_ && followers_ == 0;
    may_be_polling_ = may_be_polling_ || is_to_poll;
    lock.unlock();
    // First, so that the ring is ready for what the peer sends in answer to this.
    if (is_to_poll && polled_.size() < max_polled && std::ranges::count(polled_, source) == 0 &&
        source->start_polling()) {
      polled_.push_back(source);
    }
    if (!source->read_socket()) continue;
    lock.lock();
    in_the_middle_ = true;
  }
  return true;
}

void Pump::read_in_background() {
  std::unique_lock lock(mutex_);
  const bool wanted = background_;
  lock.unlock();
  if (wanted && read_ready(false)) {
    lock.lock();
    if (!std::exchange(in_the_middle_, false) && !led_) pause_background_locked(batching_pause);
    lock.unlock();
  }
  gate_watch_.when_readable([this] { read_in_background(); });
}

void Pump::set_background_locked(bool on) {
  if (std::exchange(background_, on) == on) return;
  control(gate_, EPOLL_CTL_MOD, sockets_, on ? std::uint32_t{EPOLLIN} : 0);
  if (on && std::exchange(may_be_polling_, false)) loop_.post([this] { stop_polling(); });
}

}  // namespace roost::net
