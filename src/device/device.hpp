#pragma once

#include <cstddef>

#include "base/bytes.hpp"

namespace roost::device {

// Memory, and the arithmetic that collectives do on it. Any thread. Work is complete when a call
// returns.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  virtual Bytes allocate(std::size_t size) const = 0;
  virtual void copy(const Bytes& to, const Bytes& from) const = 0;
  // The same, for a part of something too large for the cache.
  virtual void stream(const Bytes& to, const Bytes& from) const = 0;
  // sum = left + right, in fp32, rounded once per element. `sum` may be `left` or `right`.
  virtual void add(const Bytes& sum, const Bytes& left, const Bytes& right) const = 0;
  virtual void zero(const Bytes& vector) const = 0;
  // In place, in fp32. False if a quotient is not finite.
  virtual bool divide(const Bytes& vector, float divisor) const = 0;

  // Eight bits for each float, and one scale for each block of them. A block with a value that is
  // not finite comes back as NaN.
  virtual Bytes quantize(const Bytes& vector) const = 0;
  virtual void dequantize(const Bytes& vector, const Bytes& quantized) const = 0;
};

constexpr std::size_t quantized_block = 256;

constexpr std::size_t blocks_in(std::size_t floats) {
  return (floats + quantized_block - 1) / quantized_block;
}

constexpr std::size_t quantized_size(std::size_t floats) {
  return (blocks_in(floats) * sizeof(float)) + floats;
}

const Device& cpu();

}  // namespace roost::device
