#pragma once

#include <map>
#include <set>
#include <utility>

#include "actor/packets.hpp"
#include "base/clock.hpp"

namespace roost::host {

// What an agent knows about addresses: its own names, and how to reach the other hosts.
class Directory {
 public:
  struct Route {
    net::Token token;
    net::Address via;  // The address of a tunnel to the host, if it needs one.
  };

  Directory(net::Token token, const net::Address& own_name) : token_(std::move(token)) {
    add_own_name(own_name);
  }

  const net::Token& token() const { return token_; }

  // Returns the newest name by which others know this host. A host that listens on every interface
  // learns its names from those that dial it.
  const net::Address& own_name() const { return own_name_; }
  bool is_own(const net::Address& name) const { return own_names_.contains(name); }
  void add_own_name(const net::Address& name) { own_names_.insert(own_name_ = name); }

  void set_route(const net::Address& host, Route route) { routes_[host] = std::move(route); }
  // A host without a route of its own is dialled directly, with this agent's token.
  Route route_to(const net::Address& host) const {
    const auto route = routes_.find(host);
    return route == routes_.end() ? Route{token_, {}} : route->second;
  }

  // The timeout that new sessions propose. It is the one that was asked for most recently.
  Duration silence_timeout() const { return silence_timeout_; }
  void set_silence_timeout(Duration timeout) { silence_timeout_ = timeout; }

 private:
  net::Token token_;
  net::Address own_name_;
  std::set<net::Address> own_names_;
  std::map<net::Address, Route> routes_;
  Duration silence_timeout_ = std::chrono::seconds(30);
};

}  // namespace roost::host
