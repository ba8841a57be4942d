#include "tree_sum.hpp"

#include <algorithm>
#include <cmath>
#include <random>

namespace roost::test {

Floats noisy_floats(std::size_t count, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  Floats values(count);
  for (float& value : values) {
    value = std::ldexp(static_cast<float>(random() % 2'000'001) - 1e6F,
                       -static_cast<int>(random() % 30));
  }
  return values;
}

Floats pairwise_sum(std::vector<Floats> level) {
  while (level.size() > 1) {
    std::vector<Floats> next;
    for (std::size_t i = 0; i < level.size(); i += 2) {
      next.push_back(level[i]);
      if (i + 1 == level.size()) break;
      if (level[i].empty()) next.back() = level[i + 1];
      for (std::size_t j = 0; j < std::min(level[i].size(), level[i + 1].size()); ++j)
        next.back()[j] += level[i + 1][j];
    }
    level = std::move(next);
  }
  return level.front();
}

}  // namespace roost::test
