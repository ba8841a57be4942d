#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "actor/packets.hpp"
#include "base/bytes.hpp"
#include "base/doorbell.hpp"

namespace roost::actor {

struct Answer {
  Outcome outcome = Outcome::returned;
  Bytes body;
};

enum class Gather : std::uint8_t {
  // Ends at the first dead rank, because the others may be waiting for that one, and never answer.
  merged,
  // The same, for replies that may come from other procs than those that were called.
  unmerged,
  // Waits for every rank, and rings at each.
  each,
};

// Gathers one answer from each rank that a message went to. Any thread may use it.
class Call {
 public:
  Call(std::uint64_t id, std::size_t ranks, Gather gather)
      : id_(id), gather_(gather), answers_(ranks), done_(ranks == 0) {}

  // The first answer of a rank counts.
  void record(std::size_t index, Answer answer);
  void subscribe(const std::shared_ptr<Doorbell>& doorbell);

  std::uint64_t id() const { return id_; }
  bool done() const { return done_; }
  // They do not change once the call is done, and must not be read before.
  const std::vector<std::optional<Answer>>& answers() const;
  // The answer that came after `earlier` others, and its index.
  std::optional<std::pair<std::size_t, Answer>> arrival(std::size_t earlier) const;

 private:
  std::uint64_t id_;
  Gather gather_;
  mutable std::mutex mutex_;
  std::vector<std::optional<Answer>> answers_;
  std::vector<std::size_t> arrivals_;
  std::atomic<bool> done_;
  Subscribers subscribers_;
};

using CallPtr = std::shared_ptr<Call>;

// The calls of one proc that are not done. The holder provides the locking.
class PendingCalls {
 public:
  // Ids count up from `last_id`, which is random so that a predecessor's replies match none.
  explicit PendingCalls(std::uint64_t last_id) : last_id_(last_id) {}

  CallPtr open(const Destination& to, Gather gather);
  // Opens a call whose ranks are the agents of these hosts.
  CallPtr open(const std::vector<net::Address>& hosts);
  bool contains(std::uint64_t call) const { return calls_.contains(call); }

  void record(std::uint64_t call, std::size_t index, Answer answer);
  // From now on the death of that proc fails the answer too.
  void delegate(std::uint64_t call, std::uint32_t index, const ProcId& to);
  void proc_down(const ProcDown& down);
  // Without a host, this applies to all hosts.
  void host_down(const std::optional<net::Address>& host, Outcome outcome,
                 const std::string& cause);

 private:
  struct Pending {
    CallPtr call;
    std::uint64_t mesh = agent_mesh;
    std::vector<std::uint32_t> ranks;  // Ascending, as in every region.
    std::vector<net::Address> hosts;
    std::map<std::uint32_t, ProcId> delegates;
  };

  std::uint64_t last_id_;
  std::map<std::uint64_t, Pending> calls_;
};

}  // namespace roost::actor
