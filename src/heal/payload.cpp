#include "heal/payload.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/hash.hpp"
#include "device/device.hpp"
#include "device/parallel.hpp"

namespace roost::heal {
namespace {

constexpr std::size_t alignment = 64;

constexpr std::size_t backlog_bytes = std::size_t{256} << 20;
// This many updates may always wait, however large they are.
constexpr std::size_t least_backlog_count = 4;
constexpr std::size_t most_backlog_count = 4096;

std::size_t aligned(std::size_t size) { return (size + alignment - 1) / alignment * alignment; }

}  // namespace

Layout::Layout(const std::vector<std::uint64_t>& sizes) {
  for (const std::uint64_t size : sizes) {
    if (size > (SIZE_MAX / 2) - size_) throw Error(Fault::protocol, "a snapshot is too large");
    parts_.push_back({size_, size});
    size_ += aligned(size);
  }
}

Extent Layout::stripe(std::uint32_t index, std::uint32_t stripes) const {
  const std::size_t width = aligned((size_ + stripes - 1) / stripes);
  const std::size_t offset = std::min(size_, index * width);
  return {offset, std::min(width, size_ - offset)};
}

std::vector<Bytes> Layout::parts_of(const Bytes& whole) const {
  std::vector<Bytes> parts;
  parts.reserve(parts_.size());
  for (const auto [offset, size] : parts_) parts.push_back(whole.slice(offset, size));
  return parts;
}

Bytes Layout::cut(const std::vector<Bytes>& parts, Extent extent, const Bytes& spare) const {
  const bool fits = !spare.empty() && spare.size() >= extent.size;
  Bytes copy = fits ? spare.slice(0, extent.size) : device::cpu().allocate(extent.size);
  const auto within = [&](std::size_t offset) {
    return std::clamp(offset, extent.offset, extent.offset + extent.size) - extent.offset;
  };
  for (std::size_t index = 0; index < parts.size(); ++index) {
    const auto [offset, size] = parts_[index];
    const std::size_t begin = within(offset);
    const std::size_t end = within(offset + size);
    if (end > begin) {
      device::copy(copy.slice(begin, end - begin),
                   parts[index].slice(extent.offset + begin - offset, end - begin));
    }
    std::memset(copy.data() + end, 0, within(offset + aligned(size)) - end);
  }
  return copy;
}

void lower_thread_priority() {
  constexpr int lower_priority = 10;
  ::setpriority(PRIO_PROCESS, static_cast<id_t>(::gettid()), lower_priority);
}

Bytes prefaulted_memory(std::size_t size) {
  constexpr std::size_t page = 4096;
  lower_thread_priority();
  Bytes memory = device::cpu().allocate(size);
  for (std::size_t offset = 0; offset < size; offset += page) memory.data()[offset] = {};
  return memory;
}

BufferPool host_memory(std::size_t max_spares) {
  return BufferPool(max_spares, [](std::size_t size) { return device::cpu().allocate(size); });
}

std::vector<std::uint64_t> sizes_of(const std::vector<Bytes>& parts) {
  std::vector<std::uint64_t> sizes;
  sizes.reserve(parts.size());
  for (const Bytes& part : parts) sizes.push_back(part.size());
  return sizes;
}

std::uint64_t checksum_of(const Bytes& head, const Bytes& stripe) {
  constexpr std::size_t block = std::size_t{16} << 20;
  std::vector<std::uint64_t> sums((stripe.size() + block - 1) / block);
  device::parallel_for(sums.size(), [&](std::size_t index) {
    sums[index] = checksum(stripe.chars().substr(index * block, block));
  });
  std::uint64_t all = checksum(head.chars());
  for (const std::uint64_t sum : sums) all = hash_of({all, sum});
  return all;
}

bool Backlog::is_over(std::size_t divisor) const {
  const std::size_t most_bytes = std::max(backlog_bytes, snapshot_bytes);
  return count > most_backlog_count / divisor ||
         (count > least_backlog_count / divisor && bytes > most_bytes / divisor);
}

}  // namespace roost::heal
