#pragma once

#include <cstdint>
#include <string>

#include "net/socket.hpp"

namespace roost::collective {

// Where a rank takes part in all-reduces.
struct Endpoint {
  std::uint64_t id = 0;
  net::Address address;
  // Ranks with the same domain, unless it is empty, use the unix socket and shared memory.
  std::string domain;
  net::Address local_address;
};

}  // namespace roost::collective
