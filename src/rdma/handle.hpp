#pragma once

#include <cstdint>

#include "net/socket.hpp"

namespace roost::rdma {

// Lets any process of the job read a buffer, without running code of the buffer's owner.
struct Handle {
  net::Address address;
  std::uint64_t key = 0;
  std::uint64_t size = 0;
  bool operator==(const Handle&) const = default;
};

}  // namespace roost::rdma
