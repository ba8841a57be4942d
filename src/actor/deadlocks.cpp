#include "actor/deadlocks.hpp"

#include <utility>

#include "base/error.hpp"
#include "base/text.hpp"

namespace roost::actor {

void Deadlocks::note_wait(ActorId actor, const std::string& name, const Destination& on,
                          std::uint64_t call) {
  Waiter& waiter = waiters_[actor];
  waiter.name = name;
  if (call == 0 && waiter.credit_cycle) {
    waiter.waits.erase(0);
    throw Error(Fault::deadlock,
                text("this message cannot be sent, because the mailbox is full and the actors wait "
                     "for each other: {}. Send less at a time, or from a thread of its own",
                     std::exchange(waiter.credit_cycle, std::nullopt).value()));
  }
  std::erase_if(waiter.waits, [&](const auto& wait) {
    return wait.first != 0 && !queries_.is_pending(wait.first);
  });
  // A wait for credit probes again and again, as it must end even if it was not the last to join.
  if (!waiter.waits.insert_or_assign(call, on).second && call != 0) return;
  pass_on({++last_id_, actor, call == 0, {name}}, on, call);
}

void Deadlocks::receive(ActorId actor, Probe probe) {
  const auto waiter = waiters_.find(actor);
  if (waiter == waiters_.end() || seen_.find({probe.id, actor}) != nullptr) return;
  seen_.insert({probe.id, actor}, true);
  probe.path.push_back(waiter->second.name);
  if (actor != probe.origin) {
    for (const auto& [call, on] : waiter->second.waits) pass_on(probe, on, call);
    return;
  }
  std::string cycle;
  for (const std::string& name : probe.path) cycle += (cycle.empty() ? "" : " -> ") + name;
  if (probe.from_credit_wait) {
    waiter->second.credit_cycle = cycle;
  } else {
    effects_.emplace_back(Warning{
        text("deadlock: these actors wait for each other: {}. An actor handles one message at a "
             "time; use @concurrent_endpoint, or do not wait for one of the calls",
             cycle)});
  }
}

void Deadlocks::pass_on(Probe probe, const Destination& on, std::uint64_t call) {
  if (call != 0 && !queries_.is_pending(call)) return;
  Destination blockers = on;
  if (call == 0) {
    std::erase_if(blockers.ranks, [&](std::uint32_t rank) {
      return queries_.has_credit({on.procs.id, rank}, on.mailbox);
    });
  }
  probe.mailbox = on.mailbox;
  probe.call = call;
  effects_.emplace_back(Send{std::move(blockers), std::move(probe)});
}

}  // namespace roost::actor
