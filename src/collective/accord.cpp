#include "collective/accord.hpp"

#include <algorithm>
#include <utility>

#include "base/error.hpp"
#include "base/overloaded.hpp"

namespace roost::collective {

void Accord::hear(std::uint32_t rank, Word word) {
  const auto take = Overloaded{
      [&](word::Present& present) { return present_.emplace(rank, std::move(present)).second; },
      [&](word::Invitation& given) { return rank == 0 && !std::exchange(invitation_, given.id); },
      [&](word::Supplied& given) { return notes_.emplace(rank, std::move(given.note)).second; },
      [&](word::Done&) { return notes_.contains(rank) && done_.insert(rank).second; },
      [&](word::Declined& given) {
        declined_ = declined_.value_or(given.reason);
        return true;
      }};
  if (rank >= ranks_ || !std::visit(take, word)) {
    throw Error(Fault::protocol, "a peer's word does not fit this all-reduce");
  }
}

std::string Accord::obstacle() const {
  std::set<std::string> gpus;
  for (const auto& [rank, present] : present_) {
    if (!gpus.insert(present.gpu).second) return "two replicas share a GPU";
    if (present.version != present_.at(0).version) return "the replicas differ in its version";
  }
  return "";
}

bool Accord::needs_communicator() const {
  const std::string& first = present_.at(0).communicator;
  return ranks_ > 1 && (first.empty() || std::ranges::any_of(present_, [&](const auto& entry) {
                          return entry.second.communicator != first;
                        }));
}

std::vector<std::vector<ShareRange>> Accord::holdings() const {
  std::vector<std::vector<ShareRange>> holdings;
  holdings.reserve(ranks_);
  for (const auto& [rank, present] : present_) holdings.push_back(present.nodes);
  return holdings;
}

}  // namespace roost::collective
