#pragma once

// The messages between a Channel and an Exporter. Each request but Unpin gets one reply, in order.

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "device/device.hpp"
#include "rdma/nic.hpp"
#include "rdma/same_host.hpp"

namespace roost::rdma {

struct Range {
  std::uint64_t key = 0;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  Direction direction = Direction::read;
};

struct Hello {};
struct ConnectQueues {
  QueueAddress dialer;
};
// The bytes are the body of a write, and of the answer to a read.
struct Copy {
  Range range;
};
// The memory stays where it is until Unpin, or until the link ends.
struct Pin {
  Range range;
};
struct Unpin {};
struct Drop {
  std::uint64_t key = 0;
};
using Request = std::variant<Hello, ConnectQueues, Copy, Pin, Unpin, Drop>;

enum class Refusal : std::uint8_t { none, dropped, outside, read_only, gpu_failed };
constexpr Refusal last_value(Refusal /*unused*/) { return Refusal::gpu_failed; }

struct Reply {
  Refusal refusal = Refusal::none;
  std::uint64_t address = 0;  // This and the next two answer a Pin.
  std::optional<std::int32_t> gpu;
  std::optional<device::IpcHandle> mapping;
  std::optional<ProcessInfo> process;  // It answers a Hello.
  std::optional<QueueAddress> queues;  // It answers ConnectQueues, unless `error` is set.
  std::string error;
};

// Both ends check each range with this.
inline Refusal check_access(const Range& range, std::uint64_t size, bool writable) {
  if (range.offset > size || range.size > size - range.offset) return Refusal::outside;
  return range.direction == Direction::write && !writable ? Refusal::read_only : Refusal::none;
}

}  // namespace roost::rdma
