#pragma once

#include <deque>
#include <memory>

#include "net/link.hpp"

namespace roost::net {

// Accepts links and gives each the same handlers.
class Listener {
 public:
  // Listens at once, but accepts nobody before start(). Dialers may also come through
  // `aliases`, such as a forwarded port.
  Listener(EventLoop& loop, const Address& address, Token token, LinkHandlers handlers,
           std::vector<Address> aliases = {});

  // Call once all that the handlers use is constructed.
  void start();
  const Address& address() const { return address_; }

 private:
  void accept_waiting();
  void make_room();

  EventLoop& loop_;
  Token token_;
  LinkHandlers handlers_;
  std::vector<Address> aliases_;
  Fd socket_;
  Address address_;
  Watch watch_;
  std::deque<std::weak_ptr<Link>> unproven_;  // Oldest first.
};

}  // namespace roost::net
