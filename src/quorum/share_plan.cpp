#include "quorum/share_plan.hpp"

#include <algorithm>
#include <set>
#include <utility>

namespace roost::quorum {

ShareList even_part(std::uint32_t shares, std::size_t members, std::size_t index) {
  const auto start = [&](std::size_t i) {
    return static_cast<std::uint32_t>((i * (shares / members)) + std::min(i, shares % members));
  };
  const ShareRange part{start(index), start(index + 1)};
  return part.size() > 0 ? ShareList{part} : ShareList{};
}

std::vector<ShareList> fill_gaps(std::uint32_t shares, std::vector<ShareList> plan) {
  if (plan.empty()) return plan;
  std::vector<bool> taken(shares);
  std::set<std::pair<std::uint32_t, std::size_t>> by_load;
  for (std::size_t member = 0; member < plan.size(); ++member) {
    std::uint32_t load = 0;
    for (const ShareRange range : plan[member]) {
      std::fill(taken.begin() + range.begin, taken.begin() + range.end, true);
      load += range.size();
    }
    by_load.emplace(load, member);
  }

  // Decide first how many shares each member gets, and then which, so that they are contiguous.
  std::vector<std::uint32_t> extra(plan.size());
  for (auto left = std::count(taken.begin(), taken.end(), false); left > 0; --left) {
    auto lightest = by_load.extract(by_load.begin());
    ++lightest.value().first;
    ++extra[lightest.value().second];
    by_load.insert(std::move(lightest));
  }
  std::size_t member = 0;
  for (std::uint32_t share = 0; share < shares; ++share) {
    if (taken[share]) continue;
    while (extra[member] == 0) ++member;
    --extra[member];
    ShareList& list = plan[member];
    if (list.empty() || list.back().end != share) list.push_back({share, share});
    ++list.back().end;
  }
  return plan;
}

}  // namespace roost::quorum
