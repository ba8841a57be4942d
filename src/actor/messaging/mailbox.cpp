#include "actor/messaging/mailbox.hpp"

#include <algorithm>
#include <utility>

namespace roost::actor {

void Mailbox::put(Delivery delivery) {
  const ProcRef& sender = delivery.from.caller;
  if (!senders_.contains(sender.id)) senders_[sender.id].proc = sender;
  // A third party's order can overtake the owner's first message to a proc.
  if (delivery.envelope.kind == MessageKind::boot) {
    queue_.push_front(std::move(delivery));
    subscribers_.ring();
    return;
  }
  queue_.push_back(std::move(delivery));
  if (queue_.size() == 1) subscribers_.ring();
}

std::optional<Mailbox::Taken> Mailbox::take() {
  if (queue_.empty()) return std::nullopt;
  Taken taken{std::move(queue_.front())};
  queue_.pop_front();
  if (const auto sender = senders_.find(taken.delivery.from.caller.id); sender != senders_.end()) {
    taken.credit = sender->second.debt.consumed(net::credit_cost(taken.delivery.body.size()));
  }
  return taken;
}

bool Mailbox::holds(const ProcId& caller, std::uint64_t call) const {
  return std::ranges::any_of(queue_, [&](const Delivery& delivery) {
    return delivery.from.call == call && delivery.from.caller.id == caller;
  });
}

Mailbox::Leftovers Mailbox::close() {
  Leftovers leftovers{{}, std::move(queue_)};
  for (const auto& [id, sender] : senders_) leftovers.senders.push_back(sender.proc);
  subscribers_.ring();
  return leftovers;
}

}  // namespace roost::actor
