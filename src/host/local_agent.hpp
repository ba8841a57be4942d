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
  // `spec` must run serve_as_agent(). The constructor returns once the agent is serving.
  LocalAgent(const actor::TemplateSpec& spec, const net::Token& token,
             std::optional<Worker> worker = {});
  LocalAgent(const LocalAgent&) = delete;
  LocalAgent& operator=(const LocalAgent&) = delete;
  ~LocalAgent() { stop(); }

  const net::Address& address() const { return setup_.name; }
  pid_t pid() const { return pid_; }
  // Returns what makes this process the controller. It may be called only once.
  actor::Runtime::Setup controller_setup();

  // See Agent::on_notice().
  void give_notice() const;
  // Returns true once the agent has ended by itself.
  bool wait(Duration timeout) const;
  // Returns once the agent and all its descendants have ended, and tells whether it exited cleanly.
  bool stop();

 private:
  AgentSetup setup_;
  Fd controller_socket_;
  std::optional<Channel> channel_;
  pid_t pid_ = 0;
};

}  // namespace roost::host
