#pragma once

// Ordering and flow control between one sender and one receiver. It does no I/O.
//
// Messages between two procs can take different routes, and must neither overtake each other nor
// pile up without bound. So the sender numbers its messages, and the receiver restores that order.
// The sender also spends credit on each message, and the receiver returns the credit as it consumes
// them. Both work end to end rather than per link, so no link ever has to stop reading.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>

#include "base/error.hpp"

namespace roost::net {

// How many bytes one sender may have waiting in one mailbox, not counting its last message.
constexpr std::uint64_t credit_window = std::uint64_t{16} << 20;

// An empty message takes memory too, so each has a fixed cost.
constexpr std::uint64_t credit_cost(std::size_t body_size) { return body_size + 512; }

// The sender's side of flow control.
class SendCredit {
 public:
  // Any credit at all admits a message of any size, so that a large message cannot starve.
  bool has_credit() const { return unreturned_ < credit_window; }
  void spend(std::uint64_t cost) { unreturned_ += cost; }
  // The amount is capped, since a restarted sender can be refunded what its predecessor spent.
  void refund(std::uint64_t credit) { unreturned_ -= std::min(credit, unreturned_); }

 private:
  std::uint64_t unreturned_ = 0;
};

// The receiver's side of flow control.
class ReceiveCredit {
 public:
  // Returns the credit to send back now. Credit is returned in batches, so this is mostly 0.
  std::uint64_t consumed(std::uint64_t cost) {
    owed_ += cost;
    return owed_ >= credit_window / 4 ? std::exchange(owed_, 0) : 0;
  }

 private:
  std::uint64_t owed_ = 0;
};

// The number of a message from one sender to one receiver. When the receiver restarts, the sender
// begins a higher flow, whose sequence starts again at 0.
struct Position {
  std::uint64_t flow = 0;
  std::uint64_t sequence = 0;
};

// The receiver's reorder buffer.
template <typename Message>
class ReorderBuffer {
 public:
  static constexpr std::size_t max_held_back = std::size_t{1} << 20;

  // Delivers the messages that are now in order. Drops repeats, and messages of an earlier flow.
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
