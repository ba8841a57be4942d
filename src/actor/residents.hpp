#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <variant>

#include "actor/mailbox.hpp"
#include "actor/router.hpp"
#include "actor/supervision.hpp"
#include "base/recent_map.hpp"

namespace roost::actor {

// What an actor must attend to ahead of its letters, even in the middle of one. An Ending stays.
using Alert = std::variant<Ending, Failure, Bounce>;

// The actors and ports of one proc, and their mailboxes. The holder provides the locking.
class Residents {
 public:
  using CallKey = std::tuple<ProcId, std::uint64_t, std::uint32_t>;  // Caller, call and index.

  struct Hooks {
    // Runs the task later, under the holder's lock.
    std::function<void(Duration, std::function<void()>)> after;
    std::function<void(ActorId)> on_ended;
  };

  Residents(Router& router, bool awaits_boot, Hooks hooks);

  void receive(Delivery delivery);
  void receive(const EndActor& order);
  void alert(ActorId actor, Alert alert);
  void proc_down(const ProcId& proc);

  MailboxId open_port();
  void open_port(MailboxId port) { addresses_[port].claimed = true; }
  void close(MailboxId mailbox, const std::string& reason);
  void subscribe(MailboxId mailbox, const std::shared_ptr<Doorbell>& doorbell);
  std::optional<Delivery> take(MailboxId mailbox);

  // The actor is done with its last letter, except for replies that it gives later. Null also while
  // it has an alert.
  std::optional<Delivery> take_letter(ActorId actor);
  std::optional<Alert> take_alert(ActorId actor);
  bool has_alert(ActorId actor) const;
  void reply(const ReplyAddress& to, Outcome outcome, Bytes body);
  // A reply address is being sent on, so a mere stop of its debtor does not answer it.
  void lend(const ReplyAddress& debt);
  void owe(ActorId actor, ReplyAddress& debt);
  void forgive(ActorId actor, const CallKey& call);

  // Alerts the actor, and ends it without its help if it has not done so in time. Only a failure
  // replaces an earlier ending.
  void request_end(ActorId actor, Ending ending, Duration patience);
  void end(ActorId actor, Ending ending);
  bool lives(ActorId actor) const { return actors_.contains(actor); }

  std::string name_of(ActorId actor) const { return actors_.at(actor).name; }
  // The actor that must move before a caller can: to take or finish the call's letter, or without
  // a call to make room. 0 if there is none.
  ActorId holder_of(MailboxId mailbox, const ProcId& caller, std::uint64_t call) const;

 private:
  struct Address {
    Mailbox mailbox;
    bool claimed = false;  // By a port, or by an order to spawn.
    ActorId actor = 0;     // 0 between two lives.
    std::optional<ProcRef> owner;
    bool restartable = false;
    bool detached = false;
  };

  struct Debt {
    ReplyAddress address;
    bool lent = false;
  };

  struct Actor {
    MailboxId mailbox = 0;
    std::string name;
    std::deque<Alert> alerts;
    std::optional<Ending> ending;
    std::uint64_t deadlines = 0;  // Only the last one counts.
    std::map<CallKey, Debt> debts;
    CallKey current;
  };

  // Null once it is closed.
  Address* find_or_open(MailboxId mailbox);
  void admit(Delivery& order);
  void refuse(const Delivery& delivery, const std::string& reason);

  Router& router_;
  bool awaits_boot_;
  Hooks hooks_;
  std::map<MailboxId, Address> addresses_;
  std::map<ActorId, Actor> actors_;
  RecentMap<MailboxId, std::string> closed_{std::size_t{1} << 16};  // Actors', with the reason.
};

}  // namespace roost::actor
