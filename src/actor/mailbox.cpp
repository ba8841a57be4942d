#include "actor/mailbox.hpp"

#include <utility>

namespace roost::actor {

void Mailbox::put(Delivery delivery) {
  auto& inflow = inflows_[delivery.from.id];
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
  if (const auto inflow = inflows_.find(taken.delivery.from.id); inflow != inflows_.end()) {
    taken.credit = inflow->second.consumed(net::credit_cost(taken.delivery.body.size()));
  }
  return taken;
}

void Mailbox::put_failure(Failure failure) {
  if (closed_because_) return;
  failures_.push_back(std::move(failure));
  subscribers_.ring();
}

std::optional<Failure> Mailbox::take_failure() {
  if (failures_.empty()) return std::nullopt;
  Failure failure = std::move(failures_.front());
  failures_.pop_front();
  return failure;
}

void Mailbox::close(std::string reason) {
  closed_because_ = std::move(reason);
  failures_.clear();
  subscribers_.ring();
}

}  // namespace roost::actor
