#include "base/doorbell.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>

namespace roost {

Fd create_event() {
  return Fd::checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd");
}

void clear_event(const Fd& event) {
  eventfd_t rings = 0;
  ::eventfd_read(event.get(), &rings);
}

Doorbell::Doorbell() : event_(create_event()) {}

std::vector<std::uint64_t> Doorbell::take_tags() {
  keeps_tags_ = true;
  const std::scoped_lock lock(tags_mutex_);
  return std::exchange(tags_, {});
}

void Doorbell::ring(std::uint64_t tag) {
  if (tag != 0 && keeps_tags_) {
    const std::scoped_lock lock(tags_mutex_);
    tags_.push_back(tag);
  }
  if (const int event = state_.exchange(rung); event >= 0) ::eventfd_write(event, 1);
}

bool Doorbell::sleep_on(const Fd& event) {
  if (state_.exchange(event.get()) != rung) return true;
  take_ring();
  return false;
}

bool Doorbell::wait(Duration timeout, int first, int second) {
  if (!sleep_on(event_)) return false;
  std::array<pollfd, 3> events{
      {{first, POLLIN, 0}, {second, POLLIN, 0}, {event_.get(), POLLIN, 0}}};
  const int ready = ::poll(events.data(), events.size(), poll_timeout(timeout));
  if (events[2].revents != 0) clear_event(event_);
  return !take_ring() && events[0].revents != 0 && ready == 1;
}

void Doorbell::listen() {
  clear_event(event_);
  state_ = event_.get();
}

void Subscribers::add(const std::shared_ptr<Doorbell>& doorbell) {
  std::erase_if(doorbells_, [&](const auto& known) {
    const auto live = known.lock();
    return !live || live == doorbell;
  });
  doorbells_.push_back(doorbell);
}

void Subscribers::ring(std::uint64_t tag) const {
  for (const auto& known : doorbells_) {
    if (const auto doorbell = known.lock()) doorbell->ring(tag);
  }
}

}  // namespace roost
