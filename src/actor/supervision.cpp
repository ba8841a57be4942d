#include "actor/supervision.hpp"

#include <algorithm>
#include <utility>

namespace roost::actor {

void Supervision::adopt(MailboxId owner, std::string name, Destination members) {
  const std::uint64_t id = members.mailbox == proc_mailbox ? members.procs.id : members.mailbox;
  Ward ward{owner, std::move(name), std::move(members), {}};
  for (std::uint32_t index = 0; index < ward.members.ranks.size(); ++index) {
    ward.live[ward.members.ranks[index]] = index;
  }
  wards_.emplace(id, std::move(ward));
}

void Supervision::release_procs(std::uint64_t proc_mesh) {
  std::erase_if(wards_,
                [&](const auto& entry) { return entry.second.members.procs.id == proc_mesh; });
}

std::vector<Destination> Supervision::release_owned_by(MailboxId owner) {
  std::vector<Destination> orphans;
  std::erase_if(wards_, [&](const auto& entry) {
    if (entry.second.owner == owner) orphans.push_back(entry.second.members);
    return entry.second.owner == owner;
  });
  return orphans;
}

std::vector<Failure> Supervision::proc_down(const ProcDown& down) {
  std::vector<Failure> failures;
  for (auto ward = wards_.begin(); ward != wards_.end();) {
    auto failure = strike(ward++, down.proc);
    if (!failure || down.requested) continue;
    failure->cause = down.cause;
    failure->proc_died = true;
    failures.push_back(std::move(*failure));
  }
  // One death is one event: an owner who hears of it through an actor is not told of the proc too.
  std::set<MailboxId> told;
  for (const Failure& failure : failures) {
    if (failure.mesh != down.proc.mesh) told.insert(failure.owner);
  }
  std::erase_if(failures, [&](const Failure& failure) {
    return failure.mesh == down.proc.mesh && told.contains(failure.owner);
  });
  return failures;
}

std::optional<Failure> Supervision::actor_ended(const ProcId& proc, MailboxId actor,
                                                const std::optional<std::string>& failure) {
  const auto ward = wards_.find(actor);
  if (ward == wards_.end()) return std::nullopt;
  auto notice = strike(ward, proc);
  if (!notice || !failure) return std::nullopt;
  notice->cause = *failure;
  return notice;
}

std::optional<Failure> Supervision::strike(Wards::iterator ward, const ProcId& proc) {
  Ward& entry = ward->second;
  if (entry.members.procs.id != proc.mesh) return std::nullopt;
  const auto rank = entry.live.extract(proc.rank);
  if (!rank) return std::nullopt;
  Failure failure{entry.owner, ward->first, entry.name, rank.mapped(), {}, false};
  if (entry.live.empty()) wards_.erase(ward);
  return failure;
}

}  // namespace roost::actor
