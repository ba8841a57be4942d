#include "actor/deadlocks.hpp"

#include <utility>

#include "base/log.hpp"
#include "base/random.hpp"
#include "base/text.hpp"

namespace roost::actor {

void Deadlocks::note_wait(ActorId actor, const Destination& on, std::uint64_t call) {
  if (actor == root_actor || !residents_.lives(actor)) return;
  Waiter& waiter = waiters_[actor];
  if (call == 0 && waiter.credit_cycle) {
    waiter.waits.erase(0);
    throw Error(Fault::deadlock,
                text("this message cannot be sent, because the mailbox is full and the actors wait "
                     "for each other: {}. Send less at a time, or from a thread of its own",
                     std::exchange(waiter.credit_cycle, std::nullopt).value()));
  }
  std::erase_if(waiter.waits,
                [&](const auto& wait) { return wait.first != 0 && !calls_.contains(wait.first); });
  // A wait for credit probes again and again, as it must end even if it was not the last to join.
  if (!waiter.waits.insert_or_assign(call, on).second && call != 0) return;
  pass_on({random_id(), actor, call == 0, {residents_.name_of(actor)}}, on, call);
}

void Deadlocks::receive(const ProcId& from, Probe probe) {
  const ActorId actor = residents_.holder_of(probe.mailbox, from, probe.call);
  const auto waiter = waiters_.find(actor);
  if (waiter == waiters_.end() || seen_.find({probe.id, actor}) != nullptr) return;
  seen_.insert({probe.id, actor}, true);
  probe.path.push_back(residents_.name_of(actor));
  if (actor != probe.origin) {
    for (const auto& [call, on] : waiter->second.waits) pass_on(probe, on, call);
    return;
  }
  std::string cycle;
  for (const std::string& name : probe.path) cycle += (cycle.empty() ? "" : " -> ") + name;
  if (probe.from_credit_wait) {
    waiter->second.credit_cycle = cycle;
  } else {
    warn(
        text("deadlock: these actors wait for each other: {}. An actor handles one message at a "
             "time; use @concurrent_endpoint, or do not wait for one of the calls",
             cycle));
  }
}

void Deadlocks::pass_on(Probe probe, const Destination& on, std::uint64_t call) {
  if (call != 0 && !calls_.contains(call)) return;
  Destination blockers = on;
  if (call == 0) {
    std::erase_if(blockers.ranks, [&](std::uint32_t rank) {
      return accounts_.has_credit({on.procs.id, rank}, on.mailbox);
    });
  }
  probe.mailbox = on.mailbox;
  probe.call = call;
  router_.send(blockers, std::move(probe));
}

}  // namespace roost::actor
