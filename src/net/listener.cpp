#include "net/listener.hpp"

#include <algorithm>
#include <utility>

#include "base/log.hpp"

namespace roost::net {
namespace {

// This limit keeps silent strangers from using up the process's descriptors.
constexpr std::size_t max_unproven = 256;
// In a large job more peers than that may dial at once. So the others wait in the kernel's queue,
// unless the oldest has had this long.
constexpr Duration time_to_prove = std::chrono::seconds(2);
constexpr Duration between_looks = std::chrono::milliseconds(5);
constexpr int accepts_per_turn = 16;

std::size_t separator_in(const std::string& address) {
  return std::min(address.find("@tcp://"), address.find("@ipc://"));
}

Fd listen_on_any(const std::string& address) {
  const std::size_t at = separator_in(address);
  check_address(address.substr(0, at));
  const std::vector<Address> candidates =
      resolve(at == std::string::npos ? address : address.substr(at + 1));
  for (std::size_t i = 0; i + 1 < candidates.size(); ++i) {
    try {
      return listen_on(candidates[i]);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the last one tells why.
    }
  }
  return listen_on(candidates.back());
}

std::vector<Address> aliases_of(const Address& advertised) {
  std::vector<Address> aliases;
  try {
    aliases = resolve(advertised);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): only the others need know the name.
  }
  aliases.push_back(advertised);
  return aliases;
}

}  // namespace

Listener::Listener(EventLoop& loop, const std::string& address, Token token, LinkHandlers handlers)
    : loop_(loop),
      token_(std::move(token)),
      handlers_(std::move(handlers)),
      socket_(listen_on_any(address)),
      address_(with_port_of(address.substr(0, separator_in(address)), bound())),
      aliases_(aliases_of(address_)),
      watch_(loop, socket_) {}

void Listener::start() {
  loop_.post([this] { accept_waiting(); });
}

void Listener::accept_waiting() {
  try {
    for (int turn = 0; turn < accepts_per_turn; ++turn) {
      if (!make_room()) {
        loop_.after(between_looks, [this] { accept_waiting(); });
        return;
      }
      Fd socket = accept_from(socket_);
      if (!socket) break;
      unproven_.emplace_back(Link::accept(loop_, std::move(socket), aliases_, token_, handlers_),
                             Clock::now());
    }
    watch_.when_readable([this] { accept_waiting(); });
  } catch (const Error& error) {
    warn(error.what());
    loop_.after(std::chrono::seconds(1), [this] { accept_waiting(); });
  }
}

bool Listener::make_room() {
  std::erase_if(unproven_, [](const auto& entry) {
    const auto link = entry.first.lock();
    return !link || link->trusted();
  });
  if (unproven_.size() < max_unproven) return true;
  if (Clock::now() - unproven_.front().second < time_to_prove) return false;
  if (const auto oldest = unproven_.front().first.lock()) oldest->close();
  unproven_.pop_front();
  return true;
}

}  // namespace roost::net
