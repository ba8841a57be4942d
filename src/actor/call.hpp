#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "actor/peer_protocol.hpp"
#include "base/bytes.hpp"
#include "base/doorbell.hpp"

namespace roost::actor {

struct Answer {
  Outcome outcome = Outcome::returned;
  Bytes body;
};

// Gathers one answer from each rank that a letter went to. Any thread.
class Call {
 public:
  // Unless it is `patient`, the call is over at the first dead rank: the others may be waiting for
  // that one, and never answer.
  Call(std::size_t ranks, bool patient) : answers_(ranks), missing_(ranks), patient_(patient) {}

  // The first answer of a rank counts. Returns done().
  bool record(std::size_t index, Answer answer);
  void subscribe(const std::shared_ptr<Doorbell>& doorbell);

  bool done() const;
  std::vector<std::optional<Answer>> answers() const;

 private:
  mutable std::mutex mutex_;
  std::vector<std::optional<Answer>> answers_;
  std::size_t missing_;
  bool patient_;
  Subscribers subscribers_;
};

}  // namespace roost::actor
