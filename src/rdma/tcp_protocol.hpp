#pragma once

#include <cstdint>

namespace roost::rdma {

struct ReadRequest {
  std::uint64_t key = 0;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

// Replies come in the order of the requests, with the bytes as their body.
struct ReadReply {
  bool found = false;
};

}  // namespace roost::rdma
