#pragma once

#include <cstdint>
#include <string>

#include "net/address.hpp"

namespace roost::collective {

// The addresses at which a rank takes part in all-reduces.
struct Endpoint {
  std::uint64_t id = 0;
  net::Address address;
  // Ranks with the same non-empty domain are on one host, and use `local_address` and shared
  // memory.
  std::string domain;
  net::Address local_address;
};

}  // namespace roost::collective
