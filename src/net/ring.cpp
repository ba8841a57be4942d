#include "net/ring.hpp"

#include <array>
#include <atomic>
#include <cstring>

#include "net/shared_memory.hpp"

namespace roost::net {
namespace {

constexpr std::size_t cache_line = 64;
constexpr std::size_t ring_capacity = Ring::max_frames * cache_line;
constexpr std::size_t max_record_size = std::size_t{40} << 10;

// The head and the body follow it. No record wraps: one that begins near the end goes on into the
// spare room behind it.
struct Record {
  std::uint32_t sequence = 0;
  std::uint32_t head_size = 0;
  std::uint32_t body_size = 0;
};

std::size_t record_size(std::size_t head_size, std::size_t body_size) {
  return (sizeof(Record) + head_size + body_size + cache_line - 1) / cache_line * cache_line;
}

}  // namespace

struct Ring::Shared {
  alignas(2 * cache_line) std::atomic<std::uint64_t> written;
  alignas(2 * cache_line) std::atomic<std::uint64_t> read;
  alignas(2 * cache_line) std::atomic<std::uint32_t> is_polled;
  alignas(2 * cache_line) std::array<char, ring_capacity + max_record_size> records;
};

std::pair<Ring, SharedFd> Ring::create() {
  const Bytes memory = allocate_shared(sizeof(Shared));
  return {Ring(memory.without_file()), memory.file()};
}

Ring Ring::open(const Fd& file) {
  Bytes memory = view_shared(file, Access::write);
  if (memory.size() != sizeof(Shared)) throw Error(Fault::protocol, "a peer sent a wrong ring");
  return Ring(std::move(memory));
}

Ring::Shared& Ring::shared() const { return *reinterpret_cast<Shared*>(memory_.data()); }

Ring::Written Ring::write(std::uint32_t sequence, const Frame& frame) {
  Shared& ring = shared();
  const std::size_t size = record_size(frame.head.size(), frame.body.size());
  if (size > max_record_size || ring.is_polled.load(std::memory_order_relaxed) == 0) {
    return Written::no;
  }
  const auto has_room = [&] { return position_ + size - freed_ <= ring_capacity; };
  if (!has_room()) freed_ = ring.read.load(std::memory_order_acquire);
  if (!has_room()) return Written::no;

  const Record record{sequence, static_cast<std::uint32_t>(frame.head.size()),
                      static_cast<std::uint32_t>(frame.body.size())};
  char* const start = &ring.records[position_ % ring_capacity];
  std::memcpy(start, &record, sizeof record);
  frame.head.copy(start + sizeof record, record.head_size);
  frame.body.chars().copy(start + sizeof record + record.head_size, record.body_size);
  // Either this sees that the reader has stopped, or the reader's last look sees the frame.
  ring.written = position_ += size;
  return ring.is_polled != 0 ? Written::yes : Written::unnoticed;
}

void Ring::set_polling(bool is_polling) { shared().is_polled = is_polling ? 1 : 0; }

bool Ring::is_empty() const { return shared().written == position_; }

std::optional<Frame> Ring::read(std::uint32_t sequence) {
  if (is_empty()) return std::nullopt;
  const char* const start = &shared().records[position_ % ring_capacity];
  Record record;
  std::memcpy(&record, start, sizeof record);
  if (record.sequence != sequence) return std::nullopt;
  const std::size_t size = record_size(record.head_size, record.body_size);
  if (size > max_record_size) throw Error(Fault::protocol, "a peer wrote past the end of a ring");
  Frame frame{{start + sizeof record, record.head_size}};
  if (record.body_size > 0) {
    frame.body = Bytes::copy_of({start + sizeof record + record.head_size, record.body_size});
  }
  shared().read.store(position_ += size, std::memory_order_release);
  return frame;
}

}  // namespace roost::net
