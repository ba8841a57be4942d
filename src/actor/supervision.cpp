#include "actor/supervision.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"

namespace roost::actor {

void Supervision::adopt(BlueprintPtr mesh) {
  Ward& ward = wards_[mesh->id()];
  const std::vector<std::uint32_t>& ranks = mesh->members.ranks;
  for (std::uint32_t index = 0; index < ranks.size(); ++index) ward.live[ranks[index]] = index;
  ward.mesh = std::move(mesh);
}

void Supervision::expect_end_of_procs(std::uint64_t proc_mesh) {
  for (auto& [id, ward] : wards_) {
    if (ward.mesh->members.procs.id == proc_mesh) expect_end(ward);
  }
  std::erase_if(wards_, [](const auto& entry) { return entry.second.live.empty(); });
}

std::vector<BlueprintPtr> Supervision::expect_end_of_owned(ActorId owner) {
  std::vector<BlueprintPtr> owned;
  for (auto& [id, ward] : wards_) {
    if (ward.mesh->owner != owner) continue;
    expect_end(ward);
    owned.push_back(ward.mesh);
  }
  return owned;
}

void Supervision::expect_end(Ward& ward) {
  ward.stopping = true;
  for (const auto& [key, group] : std::exchange(ward.groups, {})) {
    for (const std::uint32_t index : group.vacant) {
      ward.live.erase(ward.mesh->members.ranks[index]);
      effects_.emplace_back(End{ward.mesh, index, {Fate::stopped, "it was between two restarts"}});
    }
  }
}

std::vector<BlueprintPtr> Supervision::release_owned(ActorId owner) {
  std::vector<BlueprintPtr> orphans;
  std::erase_if(wards_, [&](const auto& entry) {
    if (entry.second.mesh->owner == owner) orphans.push_back(entry.second.mesh);
    return entry.second.mesh->owner == owner;
  });
  return orphans;
}

void Supervision::proc_down(const ProcDown& down, Time now) {
  const std::size_t earlier = effects_.size();
  for (auto& [id, ward] : wards_) {
    if (ward.mesh->members.procs.id != down.proc.mesh) continue;
    // A proc that is recalled takes along its actors, which is a fault for those that stay away.
    const bool loses_actor = down.may_return && !ward.mesh->restart;
    const bool is_fault = (!down.requested || loses_actor) && !ward.stopping;
    lose(ward, {down.proc.rank, down.cause, true, is_fault, down.may_return}, now);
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
  tick(now);
}

void Supervision::actor_ended(const ProcId& proc, const ActorEnded& ended, Time now) {
  const auto ward = wards_.find(ended.actor);
  if (ward == wards_.end() || ward->second.mesh->members.procs.id != proc.mesh) return;
  const auto [fate, cause] = ended.ending;
  const bool may_return = fate != Fate::stopped && ward->second.mesh->restart.has_value();
  lose(ward->second, {proc.rank, cause, false, fate == Fate::failed, may_return}, now);
  tick(now);
}

void Supervision::lose(Ward& ward, const Loss& loss, Time now) {
  const auto member = ward.live.find(loss.rank);
  if (member == ward.live.end()) return;
  const Blueprint& mesh = *ward.mesh;
  const std::uint32_t index = member->second;
  Failure failure{mesh.owner, mesh.id(), mesh.name, index, loss.cause, loss.proc_died};

  if (mesh.restart && !ward.stopping) {
    Group& group = ward.groups[mesh.restart->whole_mesh ? 0 : index];
    group.ending.erase(index);
    if (loss.may_return) {
      if (!group.vacant.insert(index).second) return;  // Part of a restart that is under way.
      if (!loss.is_fault) group.due = group.due.value_or(now);
      if (!loss.is_fault || plan_restart(ward, group, failure, now)) return;
      failure.cause = text("{}\nIt had been restarted {} times within {} s, which is its budget.",
                           loss.cause, group.restarts.size(), in_seconds(mesh.restart->window));
    }
    group.vacant.erase(index);
  }
  ward.live.erase(member);
  // Its place is being kept, and those who write to it must learn that nobody will come.
  if (loss.may_return) effects_.emplace_back(End{ward.mesh, index, {Fate::failed, failure.cause}});
  if (loss.is_fault) effects_.emplace_back(std::move(failure));
}

bool Supervision::plan_restart(Ward& ward, Group& group, const Failure& failure, Time now) {
  const RestartPolicy& policy = ward.mesh->restart.value();
  std::erase_if(group.restarts, [&](Time past) { return now - past > policy.window; });
  if (group.restarts.size() >= policy.budget) return false;
  Duration pause = policy.backoff;
  for (std::size_t doublings = group.restarts.size(); doublings > 0 && pause < policy.max_backoff;
       --doublings) {
    pause *= 2;
  }
  // Counted from the restart, or a long pause would carry every failure out of the window.
  const Time due = now + std::min<Duration>(pause, policy.max_backoff);
  group.restarts.push_back(due);
  group.due = due;
  effects_.emplace_back(Restarting{failure, group.restarts.size(), due});
  if (!policy.whole_mesh) return true;

  const Ending recall{
      Fate::recalled,
      text("it is restarting with its mesh, whose rank {} has failed", failure.index)};
  for (const auto& [rank, index] : ward.live) {
    if (!group.vacant.insert(index).second) continue;
    group.ending.insert(index);
    effects_.emplace_back(End{ward.mesh, index, recall});
  }
  return true;
}

void Supervision::tick(Time now) {
  std::erase_if(wards_, [](const auto& entry) { return entry.second.live.empty(); });
  for (auto& [id, ward] : wards_) {
    for (auto& [key, group] : ward.groups) {
      if (!group.due || now < *group.due || !group.ending.empty()) continue;
      group.due.reset();
      for (const std::uint32_t index : std::exchange(group.vacant, {})) {
        effects_.emplace_back(Start{ward.mesh, index});
      }
    }
  }
}

}  // namespace roost::actor
