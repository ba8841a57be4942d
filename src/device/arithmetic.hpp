#pragma once

// On vectors of fp32 in the host's memory. Any thread.

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>

#include "base/bytes.hpp"

namespace roost::device {

// A vector of fp32 may end in `doubles` aligned elements of fp64. Returns how many of those lie in
// the given slice of it.
inline std::size_t doubles_in(const Bytes& slice, const Bytes& vector, std::size_t doubles) {
  const auto after =
      static_cast<std::size_t>(vector.data() + vector.size() - slice.data()) - slice.size();
  const std::size_t size = doubles * sizeof(double);
  return std::min(size - std::min(size, after), slice.size()) / sizeof(double);
}

// For a part of something too large for the cache.
void copy_past_cache(const Bytes& to, const Bytes& from);
// sum = left + right, rounded once per element. `sum` may be `left` or `right`. The vectors end in
// that many elements of fp64.
void add(const Bytes& sum, const Bytes& left, const Bytes& right, std::size_t doubles);
void zero(const Bytes& vector);
// In place. False if a quotient is not finite.
bool divide(const Bytes& vector, float divisor);

// Joins up to `most` evenly spaced elements of each array, from its first on.
std::string sample(std::span<const std::span<std::byte>> arrays, std::size_t element_size,
                   std::size_t most);

// Eight bits for each float, and one scale for each block of them. A block with a value that is
// not finite comes back as NaN.
Bytes quantize(const Bytes& vector);
void dequantize(const Bytes& vector, const Bytes& quantized);

constexpr std::size_t quantized_block = 256;

constexpr std::size_t blocks_in(std::size_t floats) {
  return (floats + quantized_block - 1) / quantized_block;
}

constexpr std::size_t quantized_size(std::size_t floats) {
  return (blocks_in(floats) * sizeof(float)) + floats;
}

}  // namespace roost::device
