#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "actor/messages.hpp"
#include "base/bytes.hpp"
#include "base/doorbell.hpp"
#include "net/flow.hpp"

namespace roost::actor {

// Where one rank's answer to a call goes. Any proc can answer to it.
struct ReplyAddress {
  ProcRef caller;
  std::uint64_t call = 0;  // 0 if no reply is wanted.
  std::uint32_t index = 0;
  bool merge = false;
  ActorId debtor = 0;  // Whose end would answer it instead.
};

struct Delivery {
  Letter letter;
  ReplyAddress from;
  Bytes body;

  // The receiver's position in the letter's extent.
  std::uint32_t index() const { return letter.first_index + from.index; }
};

// The letters that wait for one actor or port, bounded by their senders' credit. The holder
// provides the locking.
class Mailbox {
 public:
  struct Taken {
    Delivery delivery;
    std::uint64_t credit = 0;  // To return to the sender, unless 0.
  };

  void put(Delivery delivery);
  std::optional<Taken> take();
  bool holds(const ProcId& caller, std::uint64_t call) const;

  struct Remains {
    std::vector<ProcRef> senders;
    std::deque<Delivery> letters;
  };
  // Wakes the subscribers. The mailbox is of no use afterwards.
  Remains close();

  void forget_sender(const ProcId& sender) { senders_.erase(sender); }
  Subscribers& subscribers() { return subscribers_; }

 private:
  struct Sender {
    ProcRef proc;
    net::Debt debt;
  };

  std::map<ProcId, Sender> senders_;
  std::deque<Delivery> letters_;
  Subscribers subscribers_;
};

}  // namespace roost::actor
