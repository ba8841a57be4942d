#include "net/listener.hpp"

#include <utility>

#include "base/log.hpp"

namespace roost::net {
namespace {

// Keeps silent strangers from using up the process's descriptors.
constexpr std::size_t max_unproven = 256;
constexpr int accepts_per_turn = 16;

}  // namespace

Listener::Listener(EventLoop& loop, const Address& address, Token token, LinkHandlers handlers,
                   std::vector<Address> aliases)
    : loop_(loop),
      token_(std::move(token)),
      handlers_(std::move(handlers)),
      aliases_(std::move(aliases)),
      socket_(listen_on(address)),
      address_(bound_address(socket_)),
      watch_(loop, socket_) {}

void Listener::start() {
  loop_.post([this] { accept_waiting(); });
}

void Listener::accept_waiting() {
  try {
    for (int turn = 0; turn < accepts_per_turn; ++turn) {
      Fd socket = accept_from(socket_);
      if (!socket) break;
      make_room();
      unproven_.push_back(Link::accept(loop_, std::move(socket), aliases_, token_, handlers_));
    }
    watch_.when_readable([this] { accept_waiting(); });
  } catch (const Error& error) {
    warn(error.what());
    loop_.after(std::chrono::seconds(1), [this] { accept_waiting(); });
  }
}

void Listener::make_room() {
  std::erase_if(unproven_, [](const auto& weak) {
    const auto link = weak.lock();
    return !link || link->trusted();
  });
  if (unproven_.size() < max_unproven) return;
  if (const auto oldest = unproven_.front().lock()) oldest->close();
  unproven_.pop_front();
}

}  // namespace roost::net
