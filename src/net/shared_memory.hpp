#pragma once

#include <cstddef>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.hpp"
#include "base/fd.hpp"
#include "net/event_loop.hpp"

namespace roost::net {

// From this size on, a body crosses a unix socket as the descriptor of a file in memory.
constexpr std::size_t min_shared_size = std::size_t{1} << 20;

// Maps the start of such a file privately. The result keeps the file, so that it can be passed on.
Bytes map_shared(SharedFd file, std::size_t size);

// Returns zeroed memory whose later contents are seen by all who map its file with view_shared().
Bytes allocate_shared(std::size_t size);
enum class Access : std::uint8_t { read, write };
// Maps the whole file.
Bytes view_shared(const Fd& file, Access access = Access::read);
// Returns a string that is equal for processes that can reach each other's unix sockets. It is
// empty if that cannot be determined.
std::string local_domain();

// Builds message bodies, and puts the large ones in shared memory. The files have no names, so none
// can be left behind. It is thread-safe.
//
// Fresh pages cost several times as much as copying into them, so a file is reused once its readers
// are done. They all share one read-only open file description, which holds a shared lock. The
// kernel drops that lock with the last descriptor or mapping, even if a reader dies.
class Segments {
 public:
  explicit Segments(EventLoop& loop) : loop_(loop) {}

  Bytes join(std::span<const std::string_view> pieces);

 private:
  struct Segment {
    Fd file;
    std::size_t size = 0;
    Bytes mapping;  // A writable mapping, which it has from its second use on.
    Time written;
  };

  // Returns a kept segment that nobody reads, or a fresh one of size 0.
  Segment take_unread(std::size_t size);
  void keep(Segment segment);
  void drop_stale();

  EventLoop& loop_;
  std::mutex mutex_;
  std::vector<Segment> kept_;  // Oldest first.
  bool sweeping_ = false;
};

}  // namespace roost::net
