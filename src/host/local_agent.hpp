#pragma once

#include <sys/types.h>

#include <optional>

#include "actor/host_protocol.hpp"
#include "host/channel.hpp"
#include "net/handshake.hpp"

namespace roost::host {

// A host agent that this process starts, and that ends with it.
class LocalAgent {
 public:
  // `recipe` runs the roost-host program. Returns once the agent listens.
  LocalAgent(const actor::Recipe& recipe, const net::Token& token);
  LocalAgent(const LocalAgent&) = delete;
  LocalAgent& operator=(const LocalAgent&) = delete;
  ~LocalAgent() { stop(); }

  const net::Address& address() const { return address_; }
  pid_t pid() const { return pid_; }

  // Returns once the agent and all below it have ended.
  void stop();

 private:
  std::optional<Channel> channel_;
  pid_t pid_ = 0;
  net::Address address_;
};

}  // namespace roost::host
