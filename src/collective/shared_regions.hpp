#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "base/bytes.hpp"

namespace roost::collective {

// Refers to a body in shared memory. It is sent to a rank on the same host in place of the body.
struct RegionRef {
  std::uint64_t owner = 0;
  std::uint32_t region = 0;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

// The shared memory that one rank has allocated, and its mappings of other ranks' memory. It is
// thread-safe.
class SharedRegions {
 public:
  struct Location {
    RegionRef place;
    SharedFd file;
  };

  explicit SharedRegions(std::uint64_t owner) : owner_(owner) {}

  // The memory lasts until free(), or as long as this object.
  Bytes allocate(std::size_t size);
  // Call this only once no peer reads the memory any more.
  void free(const Bytes& memory);
  std::optional<Location> locate(const Bytes& body);

  // Returns the memory that a peer refers to. `file` comes with the first reference to a region on
  // each link.
  Bytes resolve(const RegionRef& place, const SharedFd& file, std::uint64_t epoch);
  // Removes and returns the mappings of ranks that are gone in `epoch`. Destroying them may be
  // slow.
  std::vector<Bytes> take_stale(std::uint64_t epoch,
                                const std::function<bool(std::uint64_t owner)>& is_present);

 private:
  struct Mapping {
    Bytes memory;
    std::uint64_t epoch = 0;  // The epoch in which it was last used.
  };

  std::uint64_t owner_;
  std::mutex mutex_;
  std::vector<Bytes> own_;
  std::map<std::pair<std::uint64_t, std::uint32_t>, Mapping> mapped_;
};

}  // namespace roost::collective
