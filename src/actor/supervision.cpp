#include "actor/supervision.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"

namespace roost::actor {
namespace {

// For each proc. A successor gives up on the others after a while.
constexpr std::size_t max_buried = 64;

}  // namespace

void Supervision::adopt(BlueprintPtr mesh) {
  Ward& ward = wards_[mesh->id()];
  const std::vector<std::uint32_t>& ranks = mesh->members.ranks;
  for (std::uint32_t index = 0; index < ranks.size(); ++index) ward.live[ranks[index]] = index;
  ward.mesh = std::move(mesh);
}

void Supervision::replace_body(std::uint64_t mesh, Bytes body) {
  const auto ward = wards_.find(mesh);
  if (ward == wards_.end()) return;
  Blueprint changed = *ward->second.mesh;
  changed.body = std::move(body);
  ward->second.mesh = std::make_shared<Blueprint>(std::move(changed));
}

void Supervision::expect_end_of_procs(std::uint64_t proc_mesh) {
  for (auto& [id, ward] : wards_) {
    if (ward.mesh->members.procs.id == proc_mesh) expect_end(ward);
  }
  std::erase_if(wards_, [](const auto& entry) { return entry.second.live.empty(); });
}

void Supervision::expect_end_of_actors(const Destination& actors) {
  const auto ward = wards_.find(actors.mailbox);
  if (ward != wards_.end()) ward->second.retiring.insert(actors.ranks.begin(), actors.ranks.end());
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
      effects_.emplace_back(
          end_of(*ward.mesh, index, {Fate::stopped, "it was stopped before it had restarted"}));
    }
  }
}

std::vector<BlueprintPtr> Supervision::release_owned(ActorId owner) {
  std::vector<BlueprintPtr> orphans;
  std::erase_if(wards_, [&](const auto& entry) {
    const Ward& ward = entry.second;
    if (ward.mesh->owner != owner) return false;
    orphans.push_back(ward.mesh);
    for (const auto& [rank, index] : ward.live)
      bury(end_of(*ward.mesh, index, {Fate::stopped, "its owner has ended"}));
    return true;
  });
  return orphans;
}

void Supervision::proc_down(const ProcDown& down, Time now) {
  if (const auto buried = buried_.find(down.proc); buried != buried_.end() && down.may_return) {
    effects_.insert(effects_.end(), buried->second.begin(), buried->second.end());
  }
  const std::size_t earlier = effects_.size();
  for (auto& [id, ward] : wards_) {
    if (ward.mesh->members.procs.id != down.proc.mesh) continue;
    // A proc that is recalled takes along its actors, which is a fault for those that stay away.
    const bool loses_actor = down.may_return && !ward.mesh->restart && !ward.stopping;
    const bool is_fault = !down.requested || loses_actor;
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
  if (!down.may_return) buried_.erase(down.proc);
  tick(now);
}

void Supervision::actor_ended(const ProcId& proc, const ActorEnded& ended, Time now) {
  const auto ward = wards_.find(ended.actor);
  if (ward == wards_.end() || ward->second.mesh->members.procs.id != proc.mesh) return;
  const auto [fate, cause] = ended.ending;

  lose(ward->second, {proc.rank, cause, false, fate == Fate::failed, !ended.for_good}, now);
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
    if (loss.may_return && group.vacant.contains(index)) return;  // Its restart is under way.
    if (loss.may_return && !ward.retiring.contains(loss.rank)) {
      group.vacant.insert(index);
      if (!loss.is_fault) group.due = group.due.value_or(now);
      if (!loss.is_fault || plan_restart(ward, group, failure, now)) return;
      failure.cause = text("{}\nIt had been restarted {} times within {} s, which is its budget.",
                           loss.cause, group.restarts.size(), in_seconds(mesh.restart->window));
    }
    group.vacant.erase(index);
  }
  ward.live.erase(member);
  End end = end_of(mesh, index,
                   {loss.is_fault || loss.proc_died ? Fate::failed : Fate::stopped, failure.cause});
  // Its place is being kept, and those who write to it must learn that nobody will come.
  if (loss.may_return) effects_.emplace_back(end);
  bury(std::move(end));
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
  effects_.emplace_back(
      Restarting{failure, group.restarts.size(), due, ward.mesh->of_procs() || !failure.proc_died});
  if (!policy.whole_mesh) return true;

  const Ending recall{
      Fate::recalled,
      text("it is restarting with its mesh, whose rank {} has failed", failure.index)};
  for (const auto& [rank, index] : ward.live) {
    if (!group.vacant.insert(index).second) continue;
    group.ending.insert(index);
    effects_.emplace_back(end_of(*ward.mesh, index, recall));
  }
  return true;
}

Supervision::End Supervision::end_of(const Blueprint& mesh, std::uint32_t index, Ending ending) {
  return {mesh.members.procs.at(mesh.members.ranks[index]), mesh.members.mailbox,
          std::move(ending)};
}

void Supervision::bury(End end) {
  if (end.mailbox == proc_mailbox) return;
  std::deque<End>& ends = buried_[end.proc.id];
  if (ends.size() == max_buried) ends.pop_front();
  ends.push_back(std::move(end));
}

bool Supervision::is_recalling(std::uint64_t proc_mesh) const {
  const auto ward = wards_.find(proc_mesh);
  if (ward == wards_.end()) return false;
  const auto whole = ward->second.groups.find(0);
  return whole != ward->second.groups.end() && !whole->second.ending.empty();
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
