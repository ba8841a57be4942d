#pragma once

// What travels on a Channel.

#include <cstdint>
#include <string>
#include <vector>

#include "actor/refs.hpp"
#include "net/handshake.hpp"

namespace roost::host {

// The descriptors that an agent and a template are started with. Only a template has beacons.
constexpr int channel_descriptor = 3;
constexpr int beacons_descriptor = 4;

// A controller sends a net::Token to its agent, which answers with its net::Address.

// From an agent to a template.
struct Launch {
  net::Token token;
  actor::ProcRef proc;
  std::uint32_t beacon = 0;
  std::vector<std::string> command;  // The template's own, for when it cannot fork safely.
  bool in_this_process = false;      // Set for a process that was started from that command.
};

struct Launched {
  std::int32_t pid = 0;
  std::string error;  // If there is no pid.
};

}  // namespace roost::host
