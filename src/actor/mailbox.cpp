#include "actor/mailbox.hpp"

#include <utility>

namespace roost::actor {

void Mailbox::put(Delivery delivery) {
  auto& inflow = senders_.try_emplace(delivery.from.id, Sender{delivery.from}).first->second.inflow;
  const std::uint64_t sequence = delivery.letter.sequence;
  inflow.receive(sequence, std::move(delivery));
  const bool was_empty = letters_.empty();
  while (auto next = inflow.next_in_order()) letters_.push_back(std::move(*next));
  if (was_empty && !letters_.empty()) subscribers_.ring();
}

std::optional<Mailbox::Taken> Mailbox::take() {
  if (letters_.empty()) return std::nullopt;
  Taken taken{std::move(letters_.front())};
  letters_.pop_front();
  if (const auto sender = senders_.find(taken.delivery.from.id); sender != senders_.end()) {
    taken.credit = sender->second.inflow.consumed(net::credit_cost(taken.delivery.body.size()));
  }
  return taken;
}

void Mailbox::put_failure(Failure failure) {
  failures_.push_back(std::move(failure));
  subscribers_.ring();
}

std::optional<Failure> Mailbox::take_failure() {
  if (failures_.empty()) return std::nullopt;
  Failure failure = std::move(failures_.front());
  failures_.pop_front();
  return failure;
}

Mailbox::Remains Mailbox::close() {
  Remains remains{{}, {letters_.begin(), letters_.end()}};
  for (const auto& [id, sender] : senders_) {
    remains.senders.push_back(sender.proc);
    for (const auto& [sequence, early] : sender.inflow.held_back())
      remains.letters.push_back(early);
  }
  subscribers_.ring();
  return remains;
}

}  // namespace roost::actor
