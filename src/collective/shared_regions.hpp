#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "base/bytes.hpp"

namespace roost::collective {

// Says where a body lies, in place of sending it to a rank on the same host.
struct Place {
  std::uint64_t owner = 0;
  std::uint32_t region = 0;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

// The shared memory that one rank has allocated, and its mappings of the others'. Any thread.
class SharedRegions {
 public:
  struct Location {
    Place place;
    SharedFd file;
  };

  explicit SharedRegions(std::uint64_t owner) : owner_(owner) {}

  // It lasts as long as this object.
  Bytes allocate(std::size_t size);
  // Once no peer reads it any more.
  void free(const Bytes& memory);
  std::optional<Location> locate(const Bytes& body);

  // `file` comes with the first mention of a region on each link.
  Bytes resolve(const Place& place, const SharedFd& file, std::uint64_t epoch);
  // Gives up the mappings of those who are gone by `epoch`. Letting go of them may be slow.
  std::vector<Bytes> take_stale(std::uint64_t epoch,
                                const std::function<bool(std::uint64_t owner)>& is_present);

 private:
  struct Mapping {
    Bytes memory;
    std::uint64_t epoch = 0;  // Of its last use.
  };

  std::uint64_t owner_;
  std::mutex mutex_;
  std::vector<Bytes> own_;
  std::map<std::pair<std::uint64_t, std::uint32_t>, Mapping> mapped_;
};

}  // namespace roost::collective
