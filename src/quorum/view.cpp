#include "quorum/view.hpp"

#include <algorithm>
#include <set>

namespace roost::quorum {

std::optional<std::size_t> View::index_of(const MemberId& member) const {
  const auto voter = std::ranges::lower_bound(voters, member, {}, &Voter::member);
  if (voter == voters.end() || voter->member != member) return std::nullopt;
  return static_cast<std::size_t>(voter - voters.begin());
}

ShareList View::shares_of(std::size_t index, std::uint64_t round) const {
  return round == base.round + 1 ? voters.at(index).first_shares : even_shares(index);
}

ShareList View::even_shares(std::size_t index) const {
  const std::size_t parts = std::max<std::size_t>(voters.size(), config.elastic ? full_size : 0);
  return even_part(config.shares, parts, index);
}

bool View::needs_full_hash(std::uint64_t round) const {
  return round == base.round + 1 && std::ranges::count(voters, base.round, &Voter::joined) > 0;
}

View apply(const View& previous, const ViewUpdate& update) {
  View next = update.view;
  std::set<MemberId> removed;
  for (const Removal& removal : next.removed) removed.insert(removal.member);
  for (std::size_t index = 0; index < previous.voters.size(); ++index) {
    if (removed.contains(previous.voters[index].member)) continue;
    Voter& voter = next.voters.emplace_back(previous.voters[index]);
    if (update.open_round) voter.first_shares = previous.shares_of(index, *update.open_round);
  }
  std::ranges::sort(next.voters, {}, &Voter::member);

  std::vector<ShareList> plan;
  plan.reserve(next.voters.size());
  for (std::size_t index = 0; index < next.voters.size(); ++index) {
    plan.push_back(update.open_round ? next.voters[index].first_shares : next.even_shares(index));
  }
  if (!next.config.elastic) plan = fill_gaps(next.config.shares, std::move(plan));
  for (std::size_t index = 0; index < plan.size(); ++index) {
    next.voters[index].first_shares = std::move(plan[index]);
  }
  return next;
}

}  // namespace roost::quorum
