#pragma once

// What procs and host agents say to each other.

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "actor/refs.hpp"

namespace roost::actor {

// How to start the template that forks a proc. Procs with equal recipes share a template.
struct Recipe {
  std::vector<std::string> command;
  std::vector<std::string> environment;  // NAME=VALUE
  std::string directory;
  bool operator==(const Recipe&) const = default;
};

struct Register {
  ProcId proc;
  net::Address address;
};

// The procs are leased to the link that asked: they are killed when it breaks or its proc dies.
struct SpawnProcs {
  std::uint64_t mesh = 0;
  std::uint32_t first_rank = 0;
  std::uint32_t count = 0;
  Recipe recipe;
};

// The end of these procs is no fault. Those left after the grace are killed.
struct StopProcs {
  std::uint64_t mesh = 0;
  std::uint32_t grace_ms = 0;
};

// Asks for a ProcUp once the proc listens, and a ProcDown when it ends.
struct WatchProc {
  ProcId proc;
};

using ToHost = std::variant<Register, SpawnProcs, StopProcs, WatchProc>;

struct ProcUp {
  ProcId proc;
  net::Address address;
};

struct ProcDown {
  ProcId proc;
  std::string cause;
  bool requested = false;
};

using FromHost = std::variant<ProcUp, ProcDown>;

}  // namespace roost::actor
