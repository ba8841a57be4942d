#pragma once

#include <vector>

#include "mesh/blocks.hpp"
#include "rdma/handle.hpp"

namespace roost::rdma {

// Reads part of a tensor from a buffer that holds one block of it, into memory that holds another.
struct BlockRead {
  Handle remote;
  std::uint64_t offset = 0;  // Of the block in the buffer.
  mesh::Block held;
  mesh::Block part;
  Bytes local;
  mesh::Block target;
  std::size_t element_size = 1;

  // One for each run of elements that follow each other at both ends.
  void add_transfers(std::vector<Transfer>& transfers) const;
};

}  // namespace roost::rdma
