#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "actor/host_protocol.hpp"
#include "actor/refs.hpp"

namespace roost::actor {

// What an owner is told when one rank of one of its meshes fails.
struct Failure {
  MailboxId owner = 0;
  std::uint64_t mesh = 0;
  std::string mesh_name;
  std::uint32_t index = 0;  // In the mesh as it was spawned.
  std::string cause;
  bool proc_died = false;
};

// The meshes that the actors of one proc own, and whom to tell when a part of one fails. Each rank
// is reported at most once. No I/O and no locking.
class Supervision {
 public:
  // `members.mailbox` is `proc_mailbox` for a mesh of procs.
  void adopt(MailboxId owner, std::string name, Destination members);

  // Forgets procs that are stopped on purpose, and the actors on them.
  void release_procs(std::uint64_t proc_mesh);
  // Forgets, and returns, what must stop because its owner has ended.
  std::vector<Destination> release_owned_by(MailboxId owner);

  std::vector<Failure> proc_down(const ProcDown& down);
  std::optional<Failure> actor_ended(const ProcId& proc, MailboxId actor,
                                     const std::optional<std::string>& failure);

  bool empty() const { return wards_.empty(); }

 private:
  struct Ward {
    MailboxId owner = 0;
    std::string name;
    Destination members;
    std::map<std::uint32_t, std::uint32_t> live;  // From a proc's rank to the index in this mesh.
  };
  using Wards = std::map<std::uint64_t, Ward>;

  // Null unless the ward had a live rank there. May erase the ward.
  std::optional<Failure> strike(Wards::iterator ward, const ProcId& proc);

  Wards wards_;
};

}  // namespace roost::actor
