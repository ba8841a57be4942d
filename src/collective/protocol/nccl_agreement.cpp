#include "collective/protocol/nccl_agreement.hpp"

#include <algorithm>
#include <utility>

#include "base/error.hpp"
#include "base/overloaded.hpp"

namespace roost::collective {

void NcclAgreement::on_message(std::uint32_t rank, AgreementMessage message) {
  const auto take = Overloaded{
      [&](agreement::Join& join) { return joins_.emplace(rank, std::move(join)).second; },
      [&](agreement::CommunicatorId& given) {
        return rank == 0 && !std::exchange(communicator_id_, given.id);
      },
      [&](agreement::InputReady& given) {
        return notes_.emplace(rank, std::move(given.note)).second;
      },
      [&](agreement::Done&) { return notes_.contains(rank) && done_.insert(rank).second; },
      [&](agreement::FallBack& given) {
        fallback_reason_ = fallback_reason_.value_or(given.reason);
        return true;
      }};
  if (rank >= ranks_ || !std::visit(take, message)) {
    throw Error(Fault::protocol, "a peer's message does not fit this all-reduce");
  }
}

std::string NcclAgreement::reason_against_nccl() const {
  std::set<std::pair<std::string, std::string>> gpus;
  for (const auto& [rank, join] : joins_) {
    if (!gpus.emplace(join.gpu, join.host).second) return "two replicas share a GPU";
    if (join.version != joins_.at(0).version) return "the replicas differ in its version";
  }
  return "";
}

bool NcclAgreement::needs_communicator() const {
  const agreement::Join& first = joins_.at(0);
  const auto cannot_keep = [&](const auto& entry) {
    const agreement::Join& join = entry.second;
    return join.communicator != first.communicator || join.sums != first.sums ||
           join.neighbours != ranks_on(join.host);
  };
  return ranks_ > 1 && (first.communicator.empty() || std::ranges::any_of(joins_, cannot_keep));
}

std::uint32_t NcclAgreement::ranks_on(const std::string& host) const {
  return static_cast<std::uint32_t>(
      std::ranges::count_if(joins_, [&](const auto& entry) { return entry.second.host == host; }));
}

std::vector<std::vector<ShareRange>> NcclAgreement::holdings() const {
  std::vector<std::vector<ShareRange>> holdings;
  holdings.reserve(ranks_);
  for (const auto& [rank, join] : joins_) holdings.push_back(join.nodes);
  return holdings;
}

}  // namespace roost::collective
