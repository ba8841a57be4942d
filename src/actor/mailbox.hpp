#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "actor/peer_protocol.hpp"
#include "actor/supervision.hpp"
#include "base/bytes.hpp"
#include "base/doorbell.hpp"
#include "net/flow.hpp"

namespace roost::actor {

struct Delivery {
  ProcRef from;
  Letter letter;
  Bytes body;
};

// What waits for one actor or port: letters, in order per sender and bounded by the senders'
// credit, and failures, which overtake them. The holder provides the locking.
class Mailbox {
 public:
  struct Taken {
    Delivery delivery;
    std::uint64_t credit = 0;  // To return to the sender, unless 0.
  };

  void put(Delivery delivery);
  std::optional<Taken> take();

  void put_failure(Failure failure);
  std::optional<Failure> take_failure();

  struct Remains {
    std::vector<ProcRef> senders;
    std::vector<Delivery> letters;
  };
  // Wakes the subscribers. The mailbox is of no use afterwards.
  Remains close();

  void forget_sender(const ProcId& sender) { senders_.erase(sender); }
  void subscribe(const std::shared_ptr<Doorbell>& doorbell) { subscribers_.add(doorbell); }

 private:
  struct Sender {
    ProcRef proc;
    net::Inflow<Delivery> inflow;
  };

  std::map<ProcId, Sender> senders_;
  std::deque<Delivery> letters_;
  std::deque<Failure> failures_;  // At most one per rank owned.
  Subscribers subscribers_;
};

}  // namespace roost::actor
