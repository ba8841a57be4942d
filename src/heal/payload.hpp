#pragma once

#include <vector>

#include "base/bytes.hpp"
#include "quorum/view.hpp"
#include "rdma/handle.hpp"

namespace roost::heal {

// A snapshot of a state, or the update that leads to one. Only the trainer can interpret it.
struct Payload {
  quorum::CommitId state;
  Bytes head;                // Small. It comes from the first donor alone.
  std::vector<Bytes> parts;  // Laid end to end, and cut into one stripe for each donor.
};

// From a donor: a stripe is there to be read. The frame's body is the payload's head.
struct StripeReady {
  std::uint64_t transfer = 0;
  std::uint32_t stripe = 0;
  std::uint32_t stripes = 0;
  quorum::CommitId state;
  std::vector<std::uint64_t> sizes;  // Of the parts.
  rdma::Handle handle;
  std::uint64_t checksum = 0;
};

// From a learner: the donor may free that stripe.
struct StripeAck {
  std::uint64_t key = 0;
};

struct Extent {
  std::size_t offset = 0;
  std::size_t size = 0;
};

// Where the parts and the stripes lie in the whole.
class Layout {
 public:
  explicit Layout(const std::vector<std::uint64_t>& sizes);

  std::size_t size() const { return size_; }
  Extent stripe(std::uint32_t index, std::uint32_t stripes) const;
  std::vector<Bytes> parts_of(const Bytes& whole) const;
  // A copy in the host's memory, with zeros between the parts. It is made in `spare` if that is
  // large enough.
  Bytes cut(const std::vector<Bytes>& parts, Extent extent, const Bytes& spare = {}) const;

 private:
  std::vector<Extent> parts_;
  std::size_t size_ = 0;
};

// Lowers the calling thread's priority for good, so that training on the same cores comes first.
void lower_thread_priority();
// Copying into fresh pages can take twenty times as long as into these. It calls
// lower_thread_priority().
Bytes prefaulted_memory(std::size_t size);

std::vector<std::uint64_t> sizes_of(const std::vector<Bytes>& parts);
std::uint64_t checksum_of(const Bytes& head, const Bytes& stripe);

// How much of the updates may wait for a learner, on either side.
struct Backlog {
  std::size_t count = 0;
  std::size_t bytes = 0;

  bool is_over(std::size_t divisor = 1) const;
};

}  // namespace roost::heal
