#include "quorum/lighthouse/divergence.hpp"

#include <algorithm>
#include <map>

#include "base/text.hpp"

namespace roost::quorum {
namespace {

// Voters that were admitted in a later epoch than this do not count.
std::uint64_t last_epoch_that_counts(const View& view, std::uint64_t committed_round) {
  std::uint64_t first_admission = UINT64_MAX;
  bool has_older_voter = false;
  for (const Voter& voter : view.voters) {
    if (voter.joined == committed_round) first_admission = std::min(first_admission, voter.since);
    has_older_voter = has_older_voter || voter.joined < committed_round;
  }
  return has_older_voter ? first_admission - 1 : first_admission;
}

std::optional<std::uint64_t> majority_digest(const View& view, std::uint64_t committed_round,
                                             const std::vector<std::uint64_t>& digests) {
  const std::uint64_t last_epoch = last_epoch_that_counts(view, committed_round);
  std::map<std::uint64_t, std::size_t> support;
  std::size_t counted = 0;
  for (std::size_t index = 0; index < digests.size(); ++index) {
    if (view.voters[index].since > last_epoch) continue;
    ++support[digests[index]];
    ++counted;
  }
  for (const auto& [digest, count] : support) {
    if (2 * count > counted) return digest;
  }
  return std::nullopt;
}

}  // namespace

bool remove_diverged(const View& view, std::uint64_t committed_round,
                     const std::vector<std::uint64_t>& digests, Liveness& liveness) {
  const auto majority = majority_digest(view, committed_round, digests);
  if (!majority) return false;
  const std::string detail =
      text("{} of {} agree", std::ranges::count(digests, *majority), digests.size());
  for (const Peer* peer : Peers(liveness.present)) {
    if (peer->report.value().digest != *majority) liveness.remove(peer, Reason::diverged, detail);
  }
  return true;
}

}  // namespace roost::quorum
