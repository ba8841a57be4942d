#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "collective/protocol/share_tree.hpp"

namespace roost::collective {

// The messages that each rank sends to all others, over Roost's own links, during an all-reduce on
// GPUs.
namespace agreement {

// The first message of each rank.
struct Join {
  std::vector<ShareRange> nodes;  // The partial sums that it holds.
  std::string gpu;           // Identifies its GPU, since NCCL refuses two ranks on the same one.
  std::string host;          // As NCCL sees it.
  std::int32_t version = 0;  // Its version of NCCL.
  // The communicator that it has, if any, which may be from an earlier set of ranks.
  std::string communicator;
  std::uint32_t rank_in_communicator = 0;
  std::uint32_t neighbours = 0;  // How many ranks of that communicator were on its host.
  std::uint64_t sums = 0;  // How many it has finished there. A rank that has fewer missed messages.
};

// Rank 0 sends this unless all ranks already have the same communicator.
struct CommunicatorId {
  std::string id;
};

// The sender's input is complete, so it waits only for its peers.
struct InputReady {
  std::string note;
};

// The sender holds the result.
struct Done {};

// The sender will sum over Roost's links instead of NCCL, and so all ranks must.
struct FallBack {
  std::string reason;
};

}  // namespace agreement

using AgreementMessage = std::variant<agreement::Join, agreement::CommunicatorId,
                                      agreement::InputReady, agreement::Done, agreement::FallBack>;

// Lets the ranks of one all-reduce agree on whether to use NCCL. It does no I/O.
//
// A rank that entered NCCL while a peer took Roost's links would wait forever. So each rank first
// sends Join, from which all derive the same answer. It sends InputReady when its input is
// complete, and Done when it holds the result. At any point it may send FallBack, and then all
// ranks sum over the links instead.
//
// A rank returns only once all ranks are Done, and after its own Done it falls back only because
// another rank did. So no rank has returned while others still need it for the fallback.
class NcclAgreement {
 public:
  explicit NcclAgreement(std::uint32_t ranks) : ranks_(ranks) {}

  // A rank passes its own messages in here too.
  void on_message(std::uint32_t rank, AgreementMessage message);

  // Returns the reason in the first FallBack, if there was one.
  const std::optional<std::string>& fallback_reason() const { return fallback_reason_; }
  bool all_have_joined() const { return joins_.size() == ranks_; }
  bool all_inputs_ready() const { return notes_.size() == ranks_; }
  bool all_are_done() const { return done_.size() == ranks_; }
  bool awaits(std::uint32_t rank) const { return !done_.contains(rank); }
  const std::optional<std::string>& communicator_id() const { return communicator_id_; }
  const std::map<std::uint32_t, std::string>& notes() const { return notes_; }

  // These need all ranks to have joined. The first returns an empty string if NCCL can be used.
  std::string reason_against_nccl() const;
  // Transfers between two ranks do not involve a third, so a communicator serves on without those
  // that have left. Within a host, NCCL may relay through a third, and so there it does not.
  bool needs_communicator() const;
  std::uint32_t ranks_on(const std::string& host) const;
  const agreement::Join& join_of(std::uint32_t rank) const { return joins_.at(rank); }
  std::vector<std::vector<ShareRange>> holdings() const;

 private:
  std::uint32_t ranks_;
  std::map<std::uint32_t, agreement::Join> joins_;
  std::optional<std::string> communicator_id_;
  std::map<std::uint32_t, std::string> notes_;
  std::set<std::uint32_t> done_;
  std::optional<std::string> fallback_reason_;
};

}  // namespace roost::collective
