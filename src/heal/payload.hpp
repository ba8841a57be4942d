#pragma once

#include <vector>

#include "base/buffer_pool.hpp"
#include "base/bytes.hpp"
#include "quorum/view.hpp"
#include "rdma/handle.hpp"

namespace roost::heal {

// What a state transfer carries: a snapshot of a state, or the update that leads to a state. Only
// the trainer can interpret it.
struct Payload {
  quorum::CommitId state;
  Bytes head;                // It is small, and comes from the first donor alone.
  std::vector<Bytes> parts;  // They are laid end to end, and cut into one stripe per donor.
};

// A donor tells the learner that a stripe can be read. The frame's body is the payload's head.
struct StripeReady {
  std::uint64_t transfer = 0;
  std::uint32_t stripe = 0;
  std::uint32_t stripes = 0;
  quorum::CommitId state;
  std::vector<std::uint64_t> sizes;  // The sizes of the parts.
  rdma::Handle handle;
  std::uint64_t checksum = 0;
};

// The learner tells a donor that it may free a stripe.
struct StripeAck {
  std::uint64_t key = 0;
};

struct Extent {
  std::size_t offset = 0;
  std::size_t size = 0;
};

// Tells where a payload's parts and stripes lie, once the parts are laid end to end.
class Layout {
 public:
  explicit Layout(const std::vector<std::uint64_t>& sizes);

  std::size_t size() const { return size_; }
  Extent stripe(std::uint32_t index, std::uint32_t stripes) const;
  std::vector<Bytes> parts_of(const Bytes& whole) const;
  // Copies that extent into the host's memory, with zeros between the parts. The copy is made in
  // `spare` if that is large enough.
  Bytes cut(const std::vector<Bytes>& parts, Extent extent, const Bytes& spare = {}) const;

 private:
  std::vector<Extent> parts_;
  std::size_t size_ = 0;
};

// Lowers the calling thread's priority permanently, so that training on the same cores comes first.
void lower_thread_priority();
// Returns memory whose pages are already mapped, since copying into fresh pages can take twenty
// times as long. It lowers the calling thread's priority.
Bytes prefaulted_memory(std::size_t size);
// Both sides reuse the memory of updates, for the same reason.
BufferPool host_memory(std::size_t max_spares);

std::vector<std::uint64_t> sizes_of(const std::vector<Bytes>& parts);
std::uint64_t checksum_of(const Bytes& head, const Bytes& stripe);

// The updates that wait for a learner. The donor and the receiver apply the same limit to them.
struct Backlog {
  std::size_t count = 0;
  std::size_t bytes = 0;
  // As many bytes may wait, since dropping them would cost another snapshot.
  std::size_t snapshot_bytes = 0;

  void add(std::size_t size) {
    ++count;
    bytes += size;
  }
  bool is_over(std::size_t divisor = 1) const;
};

}  // namespace roost::heal
