#pragma once

#include <deque>
#include <memory>

#include "net/link.hpp"

namespace roost::net {

// Accepts links and gives each the same handlers.
class Listener {
 public:
  // It listens at once, but accepts nobody before start(). `address` is `BIND` or
  // `ADVERTISED@BIND`, and port 0 in the advertised address stands for the bound port. Looking up a
  // name may block.
  Listener(EventLoop& loop, const std::string& address, Token token, LinkHandlers handlers);

  // Call this once everything that the handlers use has been constructed.
  void start();
  // Returns the address that others should dial.
  const Address& address() const { return address_; }
  Address bound() const { return bound_address(socket_); }

 private:
  void accept_waiting();
  // Returns false if the next peer has to wait.
  bool make_room();

  EventLoop& loop_;
  Token token_;
  LinkHandlers handlers_;
  Fd socket_;
  Address address_;
  std::vector<Address> aliases_;
  Watch watch_;
  std::deque<std::pair<std::weak_ptr<Link>, Time>> unproven_;  // Oldest first, with when it came.
};

}  // namespace roost::net
