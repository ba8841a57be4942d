#pragma once

#include <optional>
#include <string>
#include <vector>

#include "actor/actor_table.hpp"
#include "actor/messaging/sender.hpp"
#include "actor/supervision.hpp"

namespace roost::actor {

// Starts and stops the meshes that one proc's actors own. It drives Supervision, which decides on
// restarts, and carries out its effects. The holder provides the locking.
class Supervisor {
 public:
  Supervisor(Router& router, Sender& sender, ActorTable& actors, Timer after)
      : router_(router), sender_(sender), actors_(actors), after_(std::move(after)) {}

  // The call is answered once the mesh's procs or actors have started.
  CallPtr spawn(MeshSpec mesh);
  void replace_boot(std::uint64_t proc_mesh, const Bytes& body);
  // The call is answered once they have ended. Procs are killed after `grace`.
  CallPtr stop(const Destination& members, const std::string& reason, Duration grace);
  // Stops the meshes of an owner that is ending in the given way.
  std::vector<CallPtr> stop_children(ActorId owner, ExitKind kind, Duration grace);
  // Ends what the owner has left behind, without waiting for it.
  void owner_ended(ActorId owner);

  void proc_down(const ProcDown& down);
  void actor_ended(const ProcId& proc, const ActorEnded& ended);
  bool is_restarting(std::uint64_t proc_mesh) const { return state_.is_restarting(proc_mesh); }

  // Returns false if there were none.
  bool apply_effects();

 private:
  void apply(const Supervision::Effect& effect);
  // Starts the rank at `index` again, or else all ranks for the first time.
  CallPtr start(const MeshSpec& mesh, std::optional<std::uint32_t> index);

  Router& router_;
  Sender& sender_;
  ActorTable& actors_;
  Timer after_;
  Supervision state_;
};

}  // namespace roost::actor
