#include "base/doorbell.hpp"

#include <sys/eventfd.h>

namespace roost {

Doorbell::Doorbell()
    : event_(Fd::checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd")) {}

void Doorbell::ring() const { ::eventfd_write(event_.get(), 1); }

void Doorbell::wait(Duration timeout) const {
  eventfd_t rings = 0;
  if (event_.wait_readable(timeout)) ::eventfd_read(event_.get(), &rings);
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
