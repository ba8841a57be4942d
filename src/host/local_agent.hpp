#pragma once

#include <sys/types.h>

#include <optional>

#include "actor/runtime.hpp"
#include "host/spawn/channel.hpp"
#include "host/spawn/messages.hpp"

namespace roost::host {

// A host agent that this process starts, and that ends with it.
class LocalAgent {
 public:
  // `recipe` runs serve_as_agent(). Returns once the agent serves.
  LocalAgent(const actor::Recipe& recipe, const net::Token& token,
             std::optional<Worker> worker = {});
  LocalAgent(const LocalAgent&) = delete;
  LocalAgent& operator=(const LocalAgent&) = delete;
  ~LocalAgent() { stop(); }

  const net::Address& address() const { return setup_.name; }
  pid_t pid() const { return pid_; }
  // Makes this process the controller. Once.
  actor::Runtime::Setup controller_setup();

  // See Agent::on_notice().
  void give_notice() const;
  // True once the agent has ended by itself.
  bool wait(Duration timeout) const;
  // Returns once the agent and all below it have ended. True if it ended in good order.
  bool stop();

 private:
  AgentSetup setup_;
  Fd controller_socket_;
  std::optional<Channel> channel_;
  pid_t pid_ = 0;
};

}  // namespace roost::host
