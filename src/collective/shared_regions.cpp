#include "collective/shared_regions.hpp"

#include <sys/mman.h>

#include <algorithm>

#include "net/shared_memory.hpp"

namespace roost::collective {

Bytes SharedRegions::allocate(std::size_t size) {
  const std::scoped_lock lock(mutex_);
  return own_.emplace_back(net::allocate_shared(size)).without_file();
}

void SharedRegions::free(const Bytes& memory) {
  const std::scoped_lock lock(mutex_);
  const auto region = std::ranges::find(own_, memory.data(), &Bytes::data);
  if (region == own_.end()) return;
  // Free the pages now, since peers keep their mappings.
  ::madvise(region->data(), region->size(), MADV_REMOVE);
  *region = {};
}

std::optional<SharedRegions::Location> SharedRegions::locate(const Bytes& body) {
  const auto address = reinterpret_cast<std::uintptr_t>(body.data());
  const std::scoped_lock lock(mutex_);
  for (std::uint32_t region = 0; region < own_.size(); ++region) {
    const std::uint64_t offset = address - reinterpret_cast<std::uintptr_t>(own_[region].data());
    if (offset < own_[region].size()) {
      return Location{{owner_, region, offset, body.size()}, own_[region].file()};
    }
  }
  return std::nullopt;
}

Bytes SharedRegions::resolve(const RegionRef& place, const SharedFd& file, std::uint64_t epoch) {
  const std::scoped_lock lock(mutex_);
  Mapping& mapping = mapped_[{place.owner, place.region}];
  mapping.epoch = std::max(mapping.epoch, epoch);
  if (mapping.memory.empty()) {
    if (!file) throw Error(Fault::limit, "a peer's memory did not arrive; raise `ulimit -n`");
    mapping.memory = net::view_shared(*file);
  }
  if (place.offset > mapping.memory.size() || place.size > mapping.memory.size() - place.offset) {
    throw Error(Fault::protocol, "a peer named a place outside its memory");
  }
  return mapping.memory.slice(place.offset, place.size);
}

std::vector<Bytes> SharedRegions::take_stale(
    std::uint64_t epoch, const std::function<bool(std::uint64_t owner)>& is_present) {
  std::vector<Bytes> stale;
  const std::scoped_lock lock(mutex_);
  std::erase_if(mapped_, [&](const auto& entry) {
    if (entry.second.epoch >= epoch || is_present(entry.first.first)) return false;
    stale.push_back(entry.second.memory);
    return true;
  });
  return stale;
}

}  // namespace roost::collective
