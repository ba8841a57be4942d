#include "actor/supervision.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"

namespace roost::actor {
namespace {

// For each proc. Its successor closes the mailboxes of the others after a timeout.
constexpr std::size_t max_remembered_ends = 64;

}  // namespace

void Supervision::adopt(MeshSpecPtr mesh) {
  OwnedMesh& owned = meshes_[mesh->id()];
  const std::vector<std::uint32_t>& ranks = mesh->members.ranks;
  for (std::uint32_t index = 0; index < ranks.size(); ++index) owned.live[ranks[index]] = index;
  owned.mesh = std::move(mesh);
}

void Supervision::replace_body(std::uint64_t mesh, Bytes body) {
  const auto owned = meshes_.find(mesh);
  if (owned == meshes_.end()) return;
  MeshSpec changed = *owned->second.mesh;
  changed.body = std::move(body);
  owned->second.mesh = std::make_shared<MeshSpec>(std::move(changed));
}

void Supervision::expect_end_of_procs(std::uint64_t proc_mesh) {
  for (auto& [id, owned] : meshes_) {
    if (owned.mesh->members.procs.id == proc_mesh) expect_end(owned);
  }
  std::erase_if(meshes_, [](const auto& entry) { return entry.second.live.empty(); });
}

void Supervision::expect_end_of_actors(const Destination& actors) {
  const auto owned = meshes_.find(actors.mailbox);
  if (owned != meshes_.end())
    owned->second.stopping_ranks.insert(actors.ranks.begin(), actors.ranks.end());
}

std::vector<MeshSpecPtr> Supervision::expect_end_of_owned(ActorId owner) {
  std::vector<MeshSpecPtr> meshes;
  for (auto& [id, owned] : meshes_) {
    if (owned.mesh->owner != owner) continue;
    expect_end(owned);
    meshes.push_back(owned.mesh);
  }
  return meshes;
}

void Supervision::expect_end(OwnedMesh& owned) {
  owned.stopping = true;
  for (const auto& [key, group] : std::exchange(owned.groups, {})) {
    for (const std::uint32_t index : group.vacant) {
      owned.live.erase(owned.mesh->members.ranks[index]);
      effects_.emplace_back(end_of(*owned.mesh, index,
                                   {ExitKind::stopped, "it was stopped before it had restarted"}));
    }
  }
}

std::vector<MeshSpecPtr> Supervision::release_owned(ActorId owner) {
  std::vector<MeshSpecPtr> orphans;
  std::erase_if(meshes_, [&](const auto& entry) {
    const OwnedMesh& owned = entry.second;
    if (owned.mesh->owner != owner) return false;
    orphans.push_back(owned.mesh);
    for (const auto& [rank, index] : owned.live)
      remember_end(end_of(*owned.mesh, index, {ExitKind::stopped, "its owner has ended"}));
    return true;
  });
  return orphans;
}

void Supervision::proc_down(const ProcDown& down, Time now) {
  if (const auto ended = ended_.find(down.proc); ended != ended_.end() && down.may_return) {
    effects_.insert(effects_.end(), ended->second.begin(), ended->second.end());
  }
  const std::size_t earlier = effects_.size();
  for (auto& [id, owned] : meshes_) {
    if (owned.mesh->members.procs.id != down.proc.mesh) continue;
    // A proc that is killed to restart ends its actors, which is a fault for those without a
    // policy.
    const bool loses_actor = down.may_return && !owned.mesh->restart && !owned.stopping;
    const bool is_fault = !down.requested || loses_actor;
    lose(owned, {down.proc.rank, down.cause, true, is_fault, down.may_return}, now);
  }
  // One death is one event: an owner who hears of it through an actor is not told of the proc too.
  std::set<ActorId> told;
  const auto fresh = effects_.begin() + static_cast<std::ptrdiff_t>(earlier);
  for (const Effect& effect : std::span(fresh, effects_.end())) {
    const auto* failure = std::get_if<Failure>(&effect);
    if (failure && failure->mesh != down.proc.mesh) told.insert(failure->owner);
  }
  const auto repeats = std::remove_if(fresh, effects_.end(), [&](const Effect& effect) {
    const auto* failure = std::get_if<Failure>(&effect);
    return failure && failure->mesh == down.proc.mesh && told.contains(failure->owner);
  });
  effects_.erase(repeats, effects_.end());
  if (!down.may_return) ended_.erase(down.proc);
  tick(now);
}

void Supervision::actor_ended(const ProcId& proc, const ActorEnded& ended, Time now) {
  const auto owned = meshes_.find(ended.actor);
  if (owned == meshes_.end() || owned->second.mesh->members.procs.id != proc.mesh) return;
  const auto [kind, cause] = ended.exit;

  lose(owned->second, {proc.rank, cause, false, kind == ExitKind::failed, !ended.is_final}, now);
  tick(now);
}

void Supervision::lose(OwnedMesh& owned, const Loss& loss, Time now) {
  const auto member = owned.live.find(loss.rank);
  if (member == owned.live.end()) return;
  const MeshSpec& mesh = *owned.mesh;
  const std::uint32_t index = member->second;
  Failure failure{mesh.owner, mesh.id(), mesh.name, index, loss.cause, loss.proc_died};

  if (mesh.restart && !owned.stopping) {
    const std::uint32_t key = mesh.restart->whole_mesh ? 0 : index;
    Group& group = owned.groups.try_emplace(key, Group{RestartBudget(*mesh.restart)}).first->second;
    group.exiting.erase(index);
    if (loss.may_return && group.vacant.contains(index)) return;  // Its restart is under way.
    if (loss.may_return && !owned.stopping_ranks.contains(loss.rank)) {
      group.vacant.insert(index);
      if (!loss.is_fault) group.due = group.due.value_or(now);
      if (!loss.is_fault || plan_restart(owned, group, failure, now)) return;
      failure.cause = text("{}\nIt had been restarted {} times within {} s, which is its budget.",
                           loss.cause, group.budget.spent(), in_seconds(mesh.restart->window));
    }
    group.vacant.erase(index);
  }
  owned.live.erase(member);
  End end = end_of(
      mesh, index,
      {loss.is_fault || loss.proc_died ? ExitKind::failed : ExitKind::stopped, failure.cause});
  // Its mailbox is being kept, and those who send to it must learn that no successor will come.
  if (loss.may_return) effects_.emplace_back(end);
  remember_end(std::move(end));
  if (loss.is_fault) effects_.emplace_back(std::move(failure));
}

bool Supervision::plan_restart(OwnedMesh& owned, Group& group, const Failure& failure, Time now) {
  const std::optional<Time> due = group.budget.spend(now);
  if (!due) return false;
  group.due = due;
  effects_.emplace_back(Restarting{failure, group.budget.spent(), *due,
                                   owned.mesh->of_procs() || !failure.proc_died});
  if (!owned.mesh->restart.value().whole_mesh) return true;

  const Exit restart{
      ExitKind::restarting,
      text("it is restarting with its mesh, whose rank {} has failed", failure.index)};
  for (const auto& [rank, index] : owned.live) {
    if (!group.vacant.insert(index).second) continue;
    group.exiting.insert(index);
    effects_.emplace_back(end_of(*owned.mesh, index, restart));
  }
  return true;
}

Supervision::End Supervision::end_of(const MeshSpec& mesh, std::uint32_t index, Exit exit) {
  return {mesh.members.procs.at(mesh.members.ranks[index]), mesh.members.mailbox, std::move(exit)};
}

void Supervision::remember_end(End end) {
  if (end.mailbox == proc_mailbox) return;
  std::deque<End>& ends = ended_[end.proc.id];
  if (ends.size() == max_remembered_ends) ends.pop_front();
  ends.push_back(std::move(end));
}

bool Supervision::is_restarting(std::uint64_t proc_mesh) const {
  const auto owned = meshes_.find(proc_mesh);
  if (owned == meshes_.end()) return false;
  const auto whole = owned->second.groups.find(0);
  return whole != owned->second.groups.end() && !whole->second.exiting.empty();
}

void Supervision::tick(Time now) {
  std::erase_if(meshes_, [](const auto& entry) { return entry.second.live.empty(); });
  for (auto& [id, owned] : meshes_) {
    for (auto& [key, group] : owned.groups) {
      if (!group.due || now < *group.due || !group.exiting.empty()) continue;
      group.due.reset();
      for (const std::uint32_t index : std::exchange(group.vacant, {})) {
        effects_.emplace_back(Start{owned.mesh, index});
      }
    }
  }
}

}  // namespace roost::actor
