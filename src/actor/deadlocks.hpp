#pragma once

#include <map>
#include <optional>
#include <string>

#include "actor/accounts.hpp"
#include "actor/call.hpp"
#include "actor/residents.hpp"
#include "base/recent_map.hpp"

namespace roost::actor {

// Finds actors that wait for each other in a circle. One that has waited for a while sends a probe
// to those it waits for, and each of them that waits too passes it on. The last to join a circle
// thus gets its own probe back. The holder provides the locking.
class Deadlocks {
 public:
  Deadlocks(Router& router, const Residents& residents, const PendingCalls& calls,
            Accounts& accounts)
      : router_(router), residents_(residents), calls_(calls), accounts_(accounts) {}

  // The actor cannot finish its letter without the call, or with `call` 0 without credit. Throws if
  // it is known that the credit will never come.
  void note_wait(ActorId actor, const Destination& on, std::uint64_t call);
  // It has finished its letter.
  void forget(ActorId actor) { waiters_.erase(actor); }
  void receive(const ProcId& from, Probe probe);

 private:
  struct Waiter {
    std::map<std::uint64_t, Destination> waits;  // By call.
    std::optional<std::string> credit_cycle;
  };

  void pass_on(Probe probe, const Destination& on, std::uint64_t call);

  Router& router_;
  const Residents& residents_;
  const PendingCalls& calls_;
  Accounts& accounts_;
  std::map<ActorId, Waiter> waiters_;
  RecentMap<std::pair<std::uint64_t, ActorId>, bool> seen_{4096};
};

}  // namespace roost::actor
