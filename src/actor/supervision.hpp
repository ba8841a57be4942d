#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "actor/packets.hpp"
#include "actor/restart_budget.hpp"
#include "base/clock.hpp"

namespace roost::actor {

// What an owner is told when one rank of one of its meshes fails for good.
struct Failure {
  ActorId owner = 0;
  std::uint64_t mesh = 0;
  std::string mesh_name;
  std::uint32_t index = 0;  // In the mesh as it was spawned.
  std::string cause;
  bool proc_died = false;
};

// All that it takes to start a mesh, or some of its ranks again.
struct MeshSpec {
  ActorId owner = root_actor;
  std::string name;
  Destination members;  // The mailbox is `proc_mailbox` for a mesh of procs.
  std::string extent;
  Bytes body;  // Of the message that boots the procs or spawns the actors.
  std::optional<RestartPolicy> restart;
  std::vector<TemplateSpec> templates;  // For procs: one for all, or one for each.
  std::optional<ProcRef> output;
  bool detached = false;        // It outlives its owner.
  bool despite_notice = false;  // See SpawnProcs.

  bool of_procs() const { return members.mailbox == proc_mailbox; }
  std::uint64_t id() const { return of_procs() ? members.procs.id : members.mailbox; }
};

using MeshSpecPtr = std::shared_ptr<const MeshSpec>;

// Decides which ranks of the meshes that a proc's actors own are restarted and when, and which
// failures go to an owner. Each rank is reported at most once. It has no I/O, clock or locking.
class Supervision {
 public:
  struct Start {
    MeshSpecPtr mesh;
    std::uint32_t index = 0;
  };
  struct End {
    ProcRef proc;
    MailboxId mailbox = proc_mailbox;
    Exit exit;
  };
  // A failure that a restart will mend. Call tick() when it is due.
  struct Restarting {
    Failure failure;
    std::size_t attempt = 0;
    Time due;
    bool should_log = true;  // False for an actor that restarts with its proc.
  };
  using Effect = std::variant<Failure, Start, End, Restarting>;

  void adopt(MeshSpecPtr mesh);
  // Changes the body for the ranks that start from now on.
  void replace_body(std::uint64_t mesh, Bytes body);
  // These procs are being stopped, so nothing on them restarts.
  void expect_end_of_procs(std::uint64_t proc_mesh);
  // These actors are being stopped, so they do not restart. A failure is still reported.
  void expect_end_of_actors(const Destination& actors);
  // An actor is stopping the meshes that it owns, so they do not restart. Returns them.
  std::vector<MeshSpecPtr> expect_end_of_owned(ActorId owner);
  // Forgets, and returns, what an ended actor still owned.
  std::vector<MeshSpecPtr> release_owned(ActorId owner);

  void proc_down(const ProcDown& down, Time now);
  void actor_ended(const ProcId& proc, const ActorEnded& ended, Time now);
  void tick(Time now);

  // Whether some of these procs are being killed, to start again with their mesh.
  bool is_restarting(std::uint64_t proc_mesh) const;

  std::vector<Effect> take_effects() { return std::exchange(effects_, {}); }
  bool empty() const { return meshes_.empty(); }

 private:
  // The ranks that restart together: one, or all.
  struct Group {
    RestartBudget budget;
    std::optional<Time> due;
    std::set<std::uint32_t> vacant;   // Indices that are to start again,
    std::set<std::uint32_t> exiting;  // and those among them whose end is not yet known.
  };

  struct OwnedMesh {
    MeshSpecPtr mesh;
    bool stopping = false;
    std::map<std::uint32_t, std::uint32_t> live;  // From a proc's rank to the index in this mesh.
    std::map<std::uint32_t, Group> groups;
    std::set<std::uint32_t> stopping_ranks;
  };

  struct Loss {
    std::uint32_t rank = 0;
    std::string cause;
    bool proc_died = false;
    bool is_fault = false;
    bool may_return = false;
  };

  void lose(OwnedMesh& owned, const Loss& loss, Time now);
  // False if the budget is spent.
  bool plan_restart(OwnedMesh& owned, Group& group, const Failure& failure, Time now);
  void expect_end(OwnedMesh& owned);
  static End end_of(const MeshSpec& mesh, std::uint32_t index, Exit exit);
  void remember_end(End end);

  std::map<std::uint64_t, OwnedMesh> meshes_;
  // The actors that have ended on each proc, which a successor of that proc must be told of.
  std::map<ProcId, std::deque<End>> ended_;
  std::vector<Effect> effects_;
};

}  // namespace roost::actor
