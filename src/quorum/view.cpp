#include "quorum/view.hpp"

#include <algorithm>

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

}  // namespace roost::quorum
