#pragma once

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "base/bytes.hpp"

namespace roost::test {

using Floats = std::vector<float>;

// Of very different sizes, so that any other order of adding gives other bits.
inline Floats noisy_floats(std::size_t count, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  Floats values(count);
  for (float& value : values) {
    value = std::ldexp(static_cast<float>(random() % 2'000'001) - 1e6F,
                       -static_cast<int>(random() % 30));
  }
  return values;
}

inline Bytes vector_of(const Floats& values) {
  Bytes vector = Bytes::allocate(values.size() * sizeof(float));
  std::ranges::copy(values, vector.floats().begin());
  return vector;
}

// The share tree, written another way: add neighbours in pairs until one is left. An empty
// leaf is absent.
inline Floats pairwise_sum(std::vector<Floats> level) {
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

inline bool same_bits(const Bytes& actual, const Floats& expected) {
  return std::ranges::equal(std::as_bytes(actual.floats()), std::as_bytes(std::span(expected)));
}

}  // namespace roost::test
