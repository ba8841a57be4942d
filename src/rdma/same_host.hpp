#pragma once

// Copies between two processes of one machine, by the kernel, in one pass.

#include <cstdint>
#include <span>
#include <string>

#include "rdma/handle.hpp"

namespace roost::rdma {

constexpr std::size_t most_copied_together = 1024;  // IOV_MAX.

struct ProcessCard {
  std::string realm;  // Equal for processes of one host that mean the same by a pid.
  std::int32_t pid = 0;
  std::uint64_t mark_address = 0;
  std::uint64_t mark = 0;  // What is at that address.

  static ProcessCard own();
  // Whether this process is let into that one's memory.
  bool is_within_reach() const;
  void copy(Direction direction, std::uint64_t address, const Bytes& local) const;
  // In one call of the kernel. All go one way, to or from a buffer that begins at that address.
  void copy_together(std::span<const Transfer> transfers, std::uint64_t buffer_address) const;
};

// Under Yama, only ancestors get in. This adds `pid` and all below it.
void admit_descendants_of(std::int32_t pid);

}  // namespace roost::rdma
