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
  // sum = left + right, in fp32, rounded once per element. `sum` may be `left` or `right`.
  virtual void add(const Bytes& sum, const Bytes& left, const Bytes& right) const = 0;
};

const Device& cpu();

}  // namespace roost::device
