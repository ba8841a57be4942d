#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>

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

  // A closed mailbox still takes letters, so that they can be refused in order.
  void close(std::string reason);
  const std::optional<std::string>& closed_because() const { return closed_because_; }

  void forget_sender(const ProcId& sender) { inflows_.erase(sender); }
  void subscribe(const std::shared_ptr<Doorbell>& doorbell) { subscribers_.add(doorbell); }

 private:
  std::map<ProcId, net::Inflow<Delivery>> inflows_;
  std::deque<Delivery> letters_;
  std::deque<Failure> failures_;  // At most one per rank owned.
  std::optional<std::string> closed_because_;
  Subscribers subscribers_;
};

}  // namespace roost::actor
