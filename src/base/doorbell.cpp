#include "base/doorbell.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>

namespace roost {

Doorbell::Doorbell()
    : event_(Fd::checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd")) {}

void Doorbell::ring() {
  if (state_.exchange(State::rung) == State::asleep) ::eventfd_write(event_.get(), 1);
}

Doorbell::Woken Doorbell::wait(Duration timeout, int first, int second) {
  if (state_.exchange(State::asleep) == State::rung) {
    take_ring();
    return {.otherwise = true};
  }
  std::array<pollfd, 3> events{
      {{first, POLLIN, 0}, {second, POLLIN, 0}, {event_.get(), POLLIN, 0}}};
  const int ready = ::poll(events.data(), events.size(), poll_timeout(timeout));
  if (events[2].revents != 0) clear_event();
  const bool by_first = events[0].revents != 0;
  return {by_first, take_ring() || !by_first || ready > 1};
}

void Doorbell::listen() {
  clear_event();
  state_ = State::asleep;
}

void Doorbell::clear_event() const {
  eventfd_t rings = 0;
  ::eventfd_read(event_.get(), &rings);
}

void Subscribers::add(const std::shared_ptr<Doorbell>& doorbell) {
  std::erase_if(doorbells_, [&](const auto& known) {
    const auto live = known.lock();
    return !live || live == doorbell;
  });
  doorbells_.push_back(doorbell);
}

void Subscribers::ring() const {
  for (const auto& known : doorbells_) {
    if (const auto doorbell = known.lock()) doorbell->ring();
  }
}

}  // namespace roost
