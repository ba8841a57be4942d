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

// The start of such a file. Writes to it stay private. It remembers the file, to pass it on.
Bytes map_shared(SharedFd file, std::size_t size);

// Zeroed memory whose later contents are seen by all who map its file with view_shared().
Bytes allocate_shared(std::size_t size);
// The whole file, for reading only.
Bytes view_shared(const Fd& file);
// The same for processes that can reach each other's unix sockets. Empty if that cannot be told.
std::string local_domain();

// Makes bodies, the large ones in shared memory. The files have no names, so none can be left
// behind. Any thread.
//
// Fresh pages cost several times as much as copying into them, so a file is used again once its
// readers are done. They all hold one read-only description of it, with a shared lock, and the
// kernel drops that lock with the last descriptor or mapping: also if a reader dies.
class Segments {
 public:
  explicit Segments(EventLoop& loop) : loop_(loop) {}

  Bytes join(std::span<const std::string_view> pieces);

 private:
  struct Segment {
    Fd file;
    std::size_t size = 0;
    Bytes mapping;  // For writing. It has one from its second use on.
    Time written;
  };

  // A fresh one has size 0.
  Segment take_unread(std::size_t size);
  void keep(Segment segment);
  void drop_stale();

  EventLoop& loop_;
  std::mutex mutex_;
  std::vector<Segment> kept_;  // Oldest first.
  bool sweeping_ = false;
};

}  // namespace roost::net
