#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "actor/lifecycle.hpp"
#include "actor/messaging/call.hpp"
#include "actor/messaging/mailboxes.hpp"

namespace roost::actor {

// What an actor's driver is to do next.
struct NextPhase {
  Phase phase = Phase::ended;
  Exit exit;                      // Why the actor ends, in the phases after `running`.
  std::vector<CallPtr> children;  // In `stopping_children` the driver waits for these calls,
  Duration timeout{};             // but no longer than this.
};

// The actors that run in one proc. It feeds each one's Lifecycle, hands out its messages, and when
// it ends fails the calls that it has not answered and tells its owner. The holder provides the
// locking.
class ActorTable {
 public:
  using CallKey = std::tuple<ProcId, std::uint64_t, std::uint32_t>;  // Caller, call and index.

  ActorTable(Router& router, Mailboxes& mailboxes, bool awaits_boot, Timer after,
             std::function<void(ActorId)> on_ended);

  // Events from other procs.
  void receive(Delivery delivery);
  void receive(const EndActor& order);
  void alert(ActorId actor, Alert alert);
  void proc_down(const ProcId& proc);

  // Calls from an actor's driver. Runtime describes them.
  NextPhase advance(ActorId actor, const std::optional<std::string>& error,
                    const ExitTimeouts& timeouts);
  std::optional<Delivery> take_message(ActorId actor);
  std::optional<Alert> take_alert(ActorId actor);
  bool has_alert(ActorId actor) const;
  void finish_alert(ActorId actor, const Alert& alert, bool is_handled, const std::string& error);
  bool must_exit(ActorId actor);
  void reply(const ReplyAddress& to, Outcome outcome, Bytes body);

  // Alerts the actor, and ends it without its help if it has not ended by the timeout.
  void request_exit(ActorId actor, const Exit& exit, Duration timeout);
  void end(ActorId actor, Exit exit);
  void fail_boot(std::string cause) { boot_failure_ = std::move(cause); }
  void begin_shutdown();
  bool is_shutting_down() const { return is_shutting_down_; }

  // The reply address is being sent on, so a mere stop of its responder does not fail the call.
  void lend(const ReplyAddress& address);
  // From now on the actor's end fails the call.
  void add_unanswered(ActorId actor, ReplyAddress& address);
  void remove_unanswered(ActorId actor, const CallKey& call);

  bool lives(ActorId actor) const { return actors_.contains(actor); }
  std::string name_of(ActorId actor) const { return actors_.at(actor).name; }
  // The mailboxes of the actors that have a driver.
  std::vector<MailboxId> driven() const;
  // The actor that a caller waits for: to take or finish the call's message, or without a call to
  // make room in the mailbox. It is 0 if there is none.
  ActorId blocker_of(MailboxId mailbox, const ProcId& caller, std::uint64_t call) const;

 private:
  // What outlasts the restarts of an actor.
  struct Slot {
    ActorId actor = 0;  // It is 0 between a failure and the restart.
    std::optional<ProcRef> owner;
    bool restartable = false;
    bool detached = false;
  };

  struct Unanswered {
    ReplyAddress address;
    bool is_lent = false;
  };

  struct Actor {
    MailboxId mailbox = 0;
    std::string name;
    Lifecycle lifecycle;
    ReplyAddress spawner;
    bool has_driver = false;
    std::map<CallKey, Unanswered> unanswered;
    CallKey current;  // The call whose message it is handling.
  };

  Actor* find(ActorId actor);
  void admit(Delivery& order);
  std::optional<Delivery> take_proc_message();
  // Wakes the driver and sets the timer, after an event that may have changed the Lifecycle.
  void refresh(ActorId id, const Actor& actor);

  Router& router_;
  Mailboxes& mailboxes_;
  bool awaits_boot_;
  Timer after_;
  std::function<void(ActorId)> on_ended_;
  std::optional<std::string> boot_failure_;
  bool is_shutting_down_ = false;
  std::map<MailboxId, Slot> slots_;
  std::map<ActorId, Actor> actors_;
};

}  // namespace roost::actor
