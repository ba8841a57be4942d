#pragma once

#include <cstdint>
#include <optional>

#include "base/bytes.hpp"
#include "net/socket.hpp"

namespace roost::rdma {

// How a NIC names registered memory.
struct RemoteMemory {
  std::uint64_t address = 0;
  std::uint32_t key = 0;
  bool operator==(const RemoteMemory&) const = default;
};

// Lets any process of the job reach a buffer, without running code of the buffer's owner.
struct Handle {
  net::Address address;
  std::uint64_t key = 0;
  std::uint64_t size = 0;
  bool writable = false;
  std::optional<RemoteMemory> registered;
  bool is_on_gpu = false;
  bool operator==(const Handle&) const = default;
};

enum class Direction : std::uint8_t { read, write };
constexpr Direction last_value(Direction /*unused*/) { return Direction::write; }

// Between all of `local` and as much of the buffer, from `offset` on.
struct Transfer {
  Direction direction = Direction::read;
  Handle remote;
  Bytes local;
  std::uint64_t offset = 0;
};

}  // namespace roost::rdma
