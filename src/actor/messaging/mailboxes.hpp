#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "actor/messaging/mailbox.hpp"
#include "actor/messaging/router.hpp"
#include "base/clock.hpp"
#include "base/recent_map.hpp"

namespace roost::actor {

// Runs a task after a delay, under the runtime's lock.
using Timer = std::function<void(Duration, std::function<void()>)>;

// The mailboxes of one proc's actors and ports. It returns credit to senders, and rejects the
// messages that nobody will take. The holder provides the locking.
class Mailboxes {
 public:
  Mailboxes(Router& router, Timer after) : router_(router), after_(std::move(after)) {}

  // A message for an actor that has not been spawned yet opens its mailbox, for a limited time.
  void put(Delivery delivery);
  std::optional<Delivery> take(MailboxId mailbox);
  bool holds(MailboxId mailbox, const ProcId& caller, std::uint64_t call) const;
  // Fails the call, or tells the sender that its message is undeliverable.
  void reject(const Delivery& delivery, const std::string& reason);

  // Opens the mailbox for a port or an actor, until it is closed.
  void claim(MailboxId mailbox) { open_[mailbox].is_claimed = true; }
  void close(MailboxId mailbox, const std::string& reason);
  // Also remembers the reason, with which later messages are rejected.
  void close_for_good(MailboxId mailbox, const std::string& reason);
  // Null unless it has been closed for good.
  const std::string* why_closed(MailboxId mailbox) const { return closed_.find(mailbox); }

  void subscribe(MailboxId mailbox, const std::shared_ptr<Doorbell>& doorbell);
  void wake(MailboxId mailbox) { open_.at(mailbox).mailbox.subscribers().ring(); }
  void forget_sender(const ProcId& proc);

 private:
  struct Entry {
    Mailbox mailbox;
    bool is_claimed = false;
  };

  Mailbox& open_until_claimed(MailboxId mailbox);

  Router& router_;
  Timer after_;
  std::map<MailboxId, Entry> open_;
  RecentMap<MailboxId, std::string> closed_{std::size_t{1} << 16};
};

}  // namespace roost::actor
