#pragma once

// The messages that travel on a Channel.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "actor/refs.hpp"
#include "net/token.hpp"

namespace roost::host {

// The descriptors that an agent and a template are started with. Only a template has liveness
// locks.
constexpr int channel_descriptor = 3;
constexpr int liveness_descriptor = 4;

// The settings of a worker, which is an agent that serves controllers on other hosts.
struct Worker {
  std::string listen;                // `BIND` or `ADVERTISED@BIND`.
  std::string program;               // It is run for the specs that name no program.
  std::string versions;              // The versions that a controller should have too.
  std::uint64_t grace_ms = 120'000;  // How long its procs have to end after a notice.
  // If this is set, the worker ends with its last proc, or after this long without a first one.
  std::optional<std::uint64_t> once_ms;
};

// The process that starts an agent sends it this. A controller adds one end of a socket pair.
struct AgentSetup {
  net::Token token;
  net::Address name;
  actor::ProcId controller;
  std::optional<Worker> worker;
};

struct AgentStarted {
  std::optional<std::string> error;
  net::Address name;
};

// An agent's order to a template. It comes with the proc's socket to the agent, and may come with
// pipes for standard output and error.
struct Launch {
  net::Token token;
  actor::ProcRef proc;
  std::uint32_t lock_index = 0;
  std::vector<std::string> command;  // The template's own command, for when it cannot fork safely.
  bool in_this_process = false;      // It is set for a process that was started from that command.
};

struct Launched {
  std::int32_t pid = 0;
  std::string error;  // It says why, if there is no pid.
};

}  // namespace roost::host
