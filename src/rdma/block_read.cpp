#include "rdma/block_read.hpp"

#include <algorithm>

namespace roost::rdma {

void BlockRead::add_transfers(std::vector<Transfer>& transfers) const {
  const std::int64_t length = std::min(run_length(part, held), run_length(part, target));
  const mesh::Sizes from = run_starts(part, held, length);
  const mesh::Sizes to = run_starts(part, target, length);
  const auto in_bytes = [&](std::int64_t count) {
    return static_cast<std::size_t>(count) * element_size;
  };
  for (std::size_t run = 0; run < from.size(); ++run) {
    transfers.push_back({Direction::read, remote, local.slice(in_bytes(to[run]), in_bytes(length)),
                         offset + in_bytes(from[run])});
  }
}

}  // namespace roost::rdma
