#pragma once

#include <cstring>
#include <vector>

#include "base/bytes.hpp"

namespace roost::test {

using Floats = std::vector<float>;

// Of very different sizes, so that any other order of adding gives other bits.
Floats noisy_floats(std::size_t count, std::uint64_t seed);

// The share tree, written another way: add neighbours in pairs until one is left. An empty
// leaf is absent.
Floats pairwise_sum(std::vector<Floats> level);

// These touch the runtime's memory, which the sanitizers check a range at a time.
inline Bytes vector_of(const Floats& values) {
  Bytes vector = Bytes::allocate(values.size() * sizeof(float));
  if (!values.empty()) std::memcpy(vector.floats().data(), values.data(), vector.size());
  return vector;
}

inline bool same_bits(const Bytes& actual, const Floats& expected) {
  const auto floats = actual.floats();
  return floats.size() == expected.size() &&
         (floats.empty() || std::memcmp(floats.data(), expected.data(), floats.size_bytes()) == 0);
}

}  // namespace roost::test
