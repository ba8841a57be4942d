#pragma once

// Has the kernel copy memory directly between two processes of one machine.

#include <cstdint>
#include <span>
#include <string>

#include "rdma/handle.hpp"

namespace roost::rdma {

constexpr std::size_t max_batched_copies = 1024;  // IOV_MAX.

struct ProcessInfo {
  std::string pid_scope;  // Equal for processes of one host and pid namespace.
  std::int32_t pid = 0;
  std::uint64_t nonce_address = 0;
  std::uint64_t nonce = 0;  // The value at that address, which proves the pid.

  static ProcessInfo own();
  // Whether the calling process may access that process's memory.
  bool is_accessible() const;
  void copy(Direction direction, std::uint64_t address, const Bytes& local) const;
  // Uses one system call. All transfers go one way, to or from the buffer at that address.
  void copy_together(std::span<const Transfer> transfers, std::uint64_t buffer_address) const;
};

// Under Yama only ancestors may access a process's memory. This adds `pid` and its descendants.
void admit_descendants_of(std::int32_t pid);

}  // namespace roost::rdma
