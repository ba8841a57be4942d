#pragma once

#include <optional>

#include "actor/messaging/call.hpp"
#include "actor/messaging/credits.hpp"
#include "actor/messaging/router.hpp"

namespace roost::actor {

// Sends messages to mailboxes. It opens their calls, spends their credit, and fails them at once
// for the ranks that are known to be gone. The holder provides the locking.
class Sender {
 public:
  Sender(Router& router, PendingCalls& calls, Credits& credits)
      : router_(router), calls_(calls), credits_(credits) {}

  // Without `gather` no reply is wanted, and the result is null.
  CallPtr send(const Destination& to, Envelope envelope, const Bytes& body,
               std::optional<Gather> gather);

 private:
  Router& router_;
  PendingCalls& calls_;
  Credits& credits_;
};

}  // namespace roost::actor
