#include "actor/messaging/mailboxes.hpp"

#include <utility>

namespace roost::actor {
namespace {

// A third party's message can overtake the order to spawn, and an owner may be backing off.
constexpr Duration wait_for_spawn = std::chrono::minutes(2);

}  // namespace

void Mailboxes::put(Delivery delivery) {
  const MailboxId mailbox = delivery.envelope.mailbox;
  if (const auto entry = open_.find(mailbox); entry != open_.end()) {
    entry->second.mailbox.put(std::move(delivery));
    return;
  }
  const bool is_port = delivery.envelope.kind == MessageKind::port;
  const std::string* reason = why_closed(mailbox);
  if (!is_port && reason == nullptr) {
    open_until_claimed(mailbox).put(std::move(delivery));
    return;
  }
  reject(delivery, is_port ? "the port's receiver is gone" : *reason);
  router_.send(delivery.from.caller, Credit{.mailbox = mailbox, .closed = true});
}

Mailbox& Mailboxes::open_until_claimed(MailboxId mailbox) {
  after_(wait_for_spawn, [this, mailbox] {
    const auto entry = open_.find(mailbox);
    if (entry == open_.end() || entry->second.is_claimed) return;
    // It is not closed for good, in case the owner is only slow.
    close(mailbox, "it ended long ago or with an earlier process, or was never started");
  });
  return open_[mailbox].mailbox;
}

std::optional<Delivery> Mailboxes::take(MailboxId mailbox) {
  const auto entry = open_.find(mailbox);
  auto taken = entry == open_.end() ? std::nullopt : entry->second.mailbox.take();
  if (!taken) return std::nullopt;
  if (taken->credit > 0) router_.send(taken->delivery.from.caller, Credit{mailbox, taken->credit});
  return std::move(taken->delivery);
}

bool Mailboxes::holds(MailboxId mailbox, const ProcId& caller, std::uint64_t call) const {
  const auto entry = open_.find(mailbox);
  return entry != open_.end() && entry->second.mailbox.holds(caller, call);
}

void Mailboxes::reject(const Delivery& delivery, const std::string& reason) {
  const Envelope& envelope = delivery.envelope;
  router_.reply(delivery.from, Outcome::failed, Bytes::copy_of(reason));
  if (envelope.call == 0 && envelope.sender != 0) {
    router_.notify({delivery.from.caller, Undeliverable{envelope.sender, envelope.name, reason}});
  }
}

void Mailboxes::close(MailboxId mailbox, const std::string& reason) {
  auto entry = open_.extract(mailbox);
  if (!entry) return;
  const auto [senders, messages] = entry.mapped().mailbox.close();
  for (const Delivery& delivery : messages) {
    // A port that was open has accepted its messages, and its receiver chose to drop them.
    if (delivery.envelope.kind != MessageKind::port) reject(delivery, reason);
  }
  for (const ProcRef& sender : senders) {
    router_.send(sender, Credit{.mailbox = mailbox, .closed = true});
  }
}

void Mailboxes::close_for_good(MailboxId mailbox, const std::string& reason) {
  closed_.insert(mailbox, reason);
  close(mailbox, reason);
}

void Mailboxes::subscribe(MailboxId mailbox, const std::shared_ptr<Doorbell>& doorbell) {
  const auto entry = open_.find(mailbox);
  if (entry != open_.end()) entry->second.mailbox.subscribers().add(doorbell);
}

void Mailboxes::forget_sender(const ProcId& proc) {
  for (auto& [id, entry] : open_) entry.mailbox.forget_sender(proc);
}

}  // namespace roost::actor
