#pragma once

#include <deque>
#include <memory>

#include "net/link.hpp"

namespace roost::net {

// Accepts links and gives each the same handlers.
class Listener {
 public:
  // Listens at once, but accepts nobody before start(). `address` is `BIND` or `ADVERTISED@BIND`,
  // and port 0 in the advertised one stands for the port that is bound. A name may block.
  Listener(EventLoop& loop, const std::string& address, Token token, LinkHandlers handlers);

  // Call once all that the handlers use is constructed.
  void start();
  // What to tell dialers.
  const Address& address() const { return address_; }
  Address bound() const { return bound_address(socket_); }

 private:
  void accept_waiting();
  void make_room();

  EventLoop& loop_;
  Token token_;
  LinkHandlers handlers_;
  Fd socket_;
  Address address_;
  std::vector<Address> aliases_;
  Watch watch_;
  std::deque<std::weak_ptr<Link>> unproven_;  // Oldest first.
};

}  // namespace roost::net
