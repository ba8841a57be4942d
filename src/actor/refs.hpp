#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "net/socket.hpp"

namespace roost::actor {

// Names an actor mesh or a port. The actors of one mesh have the same id, each on its own proc.
using MailboxId = std::uint64_t;

// Every proc has this mailbox, for the orders to start actors and to end.
constexpr MailboxId proc_mailbox = 0;
// Where a controller gets what its procs print.
constexpr MailboxId output_mailbox = 1;

// One incarnation of an actor. A restarted actor keeps its mailbox and gets a new id.
using ActorId = std::uint64_t;

// Stands for a proc's code outside any actor, and serves `proc_mailbox`.
constexpr ActorId root_actor = 1;

// Chosen by whoever spawns the proc, so that references work before the proc exists. A restarted
// proc keeps it.
struct ProcId {
  std::uint64_t mesh = 0;
  std::uint32_t rank = 0;
  auto operator<=>(const ProcId&) const = default;
};

// The ranks of this mesh, on any host, are that host's agent.
constexpr std::uint64_t agent_mesh = 0;

struct ProcRef {
  ProcId id;
  net::Address host;  // The agent there has a link to the proc, and knows whether it lives.
  auto operator<=>(const ProcRef&) const = default;
};

struct ProcMeshRef {
  std::uint64_t id = 0;
  std::vector<net::Address> hosts;
  std::uint32_t per_host = 1;

  const net::Address& host_of(std::uint32_t rank) const { return hosts.at(rank / per_host); }
  ProcRef at(std::uint32_t rank) const { return {{id, rank}, host_of(rank)}; }
};

// One mailbox on each of some procs of a mesh.
struct Destination {
  ProcMeshRef procs;
  std::vector<std::uint32_t> ranks;
  MailboxId mailbox = proc_mailbox;

  // Only the one rank is ever looked up, so one host stands for all.
  static Destination of(const ProcRef& proc, MailboxId mailbox) {
    return {{proc.id.mesh, {proc.host}, proc.id.rank + 1}, {proc.id.rank}, mailbox};
  }
};

}  // namespace roost::actor
