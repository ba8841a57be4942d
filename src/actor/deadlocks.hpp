#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "actor/messages.hpp"
#include "base/recent_map.hpp"

namespace roost::actor {

// Finds actors that wait for each other in a cycle. One that has waited for a while sends a probe
// to those it waits for, and each of them that waits too passes it on. The last to join a cycle
// thus gets its own probe back. It has no I/O, clock or locking.
class Deadlocks {
 public:
  // What it needs to know of the proc's messages.
  struct Queries {
    std::function<bool(std::uint64_t call)> is_pending;
    std::function<bool(const ProcId&, MailboxId)> has_credit;
  };

  struct Send {
    Destination to;
    Probe probe;
  };
  struct Warning {
    std::string text;
  };
  using Effect = std::variant<Send, Warning>;

  // The ids of probes count up from `last_id`, which must differ widely between procs.
  Deadlocks(Queries queries, std::uint64_t last_id)
      : queries_(std::move(queries)), last_id_(last_id) {}

  // The actor cannot finish its message until the call is done, or with `call` 0 until there is
  // credit. Throws if it is known that the credit will never come.
  void note_wait(ActorId actor, const std::string& name, const Destination& on, std::uint64_t call);
  // The actor has finished its message.
  void forget(ActorId actor) { waiters_.erase(actor); }
  // The probe's sender waits for this actor.
  void receive(ActorId actor, Probe probe);

  std::vector<Effect> take_effects() { return std::exchange(effects_, {}); }

 private:
  struct Waiter {
    std::string name;
    std::map<std::uint64_t, Destination> waits;  // By call.
    std::optional<std::string> credit_cycle;
  };

  void pass_on(Probe probe, const Destination& on, std::uint64_t call);

  Queries queries_;
  std::uint64_t last_id_;
  std::map<ActorId, Waiter> waiters_;
  RecentMap<std::pair<std::uint64_t, ActorId>, bool> seen_{4096};
  std::vector<Effect> effects_;
};

}  // namespace roost::actor
