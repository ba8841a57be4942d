#pragma once

// Order and credit between one sender and one receiver. They are kept end to end rather than per
// link, so a link never has to stop reading and a message may take any route.

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "base/error.hpp"

namespace roost::net {

// How much one sender may have waiting at one receiver, give or take its last message.
constexpr std::uint64_t credit_window = std::uint64_t{16} << 20;

// Empty messages take memory too.
constexpr std::uint64_t credit_cost(std::size_t body_size) { return body_size + 256; }

class Outflow {
 public:
  // Any credit admits a message of any size, so that a large one cannot starve.
  bool has_credit() const { return unreturned_ < credit_window; }

  // Returns the message's sequence number.
  std::uint64_t send(std::uint64_t cost) {
    unreturned_ += cost;
    return next_sequence_++;
  }

  void refund(std::uint64_t credit) {
    if (credit > unreturned_) throw Error(Fault::protocol, "a peer returned unspent credit");
    unreturned_ -= credit;
  }

 private:
  std::uint64_t next_sequence_ = 0;
  std::uint64_t unreturned_ = 0;
};

template <typename Message>
class Inflow {
 public:
  // Drops a repeat, and holds back a message that came early.
  void receive(std::uint64_t sequence, Message message) {
    if (sequence < next_sequence_) return;
    if (sequence - next_sequence_ > max_lead) {
      throw Error(Fault::protocol, "a peer sent further ahead than its credit allows");
    }
    waiting_.insert({sequence, std::move(message)});
  }

  std::optional<Message> next_in_order() {
    auto node = waiting_.extract(next_sequence_);
    if (!node) return std::nullopt;
    ++next_sequence_;
    return std::move(node.mapped());
  }

  const std::map<std::uint64_t, Message>& held_back() const { return waiting_; }

  // Returns the credit to send back now. It goes in batches, so this is mostly 0.
  std::uint64_t consumed(std::uint64_t cost) {
    owed_ += cost;
    return owed_ >= credit_window / 4 ? std::exchange(owed_, 0) : 0;
  }

 private:
  static constexpr std::uint64_t max_lead = 2 * credit_window / credit_cost(0);

  std::uint64_t next_sequence_ = 0;
  std::uint64_t owed_ = 0;
  std::map<std::uint64_t, Message> waiting_;
};

}  // namespace roost::net
