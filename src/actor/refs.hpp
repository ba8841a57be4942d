#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include "net/socket.hpp"

namespace roost::actor {

// Names an actor mesh or a port. The actors of one mesh have the same id, each on its own proc.
using MailboxId = std::uint64_t;

// Every proc has this mailbox, for the orders to start actors and to end.
constexpr MailboxId proc_mailbox = 0;

// Chosen by whoever spawns the proc, so that references work before the proc exists.
struct ProcId {
  std::uint64_t mesh = 0;
  std::uint32_t rank = 0;
  auto operator<=>(const ProcId&) const = default;
};

struct ProcRef {
  ProcId id;
  net::Address host;  // The agent there knows the proc's address and its fate.
};

struct ProcMeshRef {
  std::uint64_t id = 0;
  std::vector<net::Address> hosts;
  std::uint32_t per_host = 1;

  ProcRef at(std::uint32_t rank) const { return {{id, rank}, hosts.at(rank / per_host)}; }
};

// One mailbox on each of some procs of a mesh.
struct Destination {
  ProcMeshRef procs;
  std::vector<std::uint32_t> ranks;
  MailboxId mailbox = proc_mailbox;
};

}  // namespace roost::actor
