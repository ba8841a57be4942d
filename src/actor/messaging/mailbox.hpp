#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "actor/messages.hpp"
#include "base/bytes.hpp"
#include "base/doorbell.hpp"
#include "net/protocol/flow.hpp"

namespace roost::actor {

// A message as its receiver gets it.
struct Delivery {
  Envelope envelope;
  ReplyAddress from;
  Bytes body;

  // The receiver's position in the envelope's extent.
  std::uint32_t index() const { return envelope.first_index + from.index; }
};

// The messages that wait for one actor or port, bounded by their senders' credit. The holder
// provides the locking.
class Mailbox {
 public:
  struct Taken {
    Delivery delivery;
    std::uint64_t credit = 0;  // What to return to the sender, unless it is 0.
  };

  void put(Delivery delivery);
  std::optional<Taken> take();
  bool holds(const ProcId& caller, std::uint64_t call) const;

  struct Leftovers {
    std::vector<ProcRef> senders;
    std::deque<Delivery> messages;
  };
  // Wakes the subscribers. The mailbox must not be used afterwards.
  Leftovers close();

  void forget_sender(const ProcId& sender) { senders_.erase(sender); }
  Subscribers& subscribers() { return subscribers_; }

 private:
  struct Sender {
    ProcRef proc;
    net::ReceiveCredit debt;
  };

  std::map<ProcId, Sender> senders_;
  std::deque<Delivery> queue_;
  Subscribers subscribers_;
};

}  // namespace roost::actor
