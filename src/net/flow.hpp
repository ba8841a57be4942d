#pragma once

// Order and credit between one sender and one receiver. They are kept end to end rather than per
// link, so a link never has to stop reading and a message may take any route.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>

#include "base/error.hpp"

namespace roost::net {

// How much one sender may have waiting in one mailbox, give or take its last message.
constexpr std::uint64_t credit_window = std::uint64_t{16} << 20;

// Empty messages take memory too.
constexpr std::uint64_t credit_cost(std::size_t body_size) { return body_size + 512; }

// The sender's account.
class Spending {
 public:
  // Any credit admits a message of any size, so that a large one cannot starve.
  bool has_credit() const { return unreturned_ < credit_window; }
  void spend(std::uint64_t cost) { unreturned_ += cost; }
  // A restarted sender can be refunded what its predecessor spent.
  void refund(std::uint64_t credit) { unreturned_ -= std::min(credit, unreturned_); }

 private:
  std::uint64_t unreturned_ = 0;
};

// The receiver's account.
class Debt {
 public:
  // Returns the credit to send back now. It goes in batches, so this is mostly 0.
  std::uint64_t consumed(std::uint64_t cost) {
    owed_ += cost;
    return owed_ >= credit_window / 4 ? std::exchange(owed_, 0) : 0;
  }

 private:
  std::uint64_t owed_ = 0;
};

// A message's place in what one sender sends to one receiver. A sender who has heard of the
// receiver's end begins a higher flow for its successor.
struct Position {
  std::uint64_t flow = 0;
  std::uint64_t sequence = 0;
};

template <typename Message>
class Inflow {
 public:
  static constexpr std::size_t max_held_back = std::size_t{1} << 20;

  // Delivers what is now in order. Drops repeats and what belongs to an abandoned flow.
  template <typename Deliver>
  void receive(Position position, Message message, const Deliver& deliver) {
    if (position.flow > next_.flow) {
      next_ = {position.flow, 0};
      held_back_.clear();
    }
    if (position.flow < next_.flow || position.sequence < next_.sequence) return;
    if (position.sequence > next_.sequence) {
      if (held_back_.size() >= max_held_back) {
        throw Error(Fault::protocol, "a peer sent further ahead than its credit allows");
      }
      held_back_.insert({position.sequence, std::move(message)});
      return;
    }
    ++next_.sequence;
    deliver(std::move(message));
    while (auto early = held_back_.extract(next_.sequence)) {
      ++next_.sequence;
      deliver(std::move(early.mapped()));
    }
  }

 private:
  Position next_;
  std::map<std::uint64_t, Message> held_back_;
};

}  // namespace roost::net
