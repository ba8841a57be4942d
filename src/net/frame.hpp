#pragma once

#include <cstdint>
#include <cstdlib>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/buffer_pool.hpp"
#include "base/bytes.hpp"

namespace roost::net {

constexpr std::uint64_t max_head_size = std::uint64_t{16} << 20;
constexpr std::uint64_t max_body_size = std::uint64_t{16} << 30;

// One message on a link. It has a small encoded head, and a body that is sent without a copy.
struct Frame {
  std::string head;
  Bytes body;
  SharedFd descriptor;
};

// Tells what the descriptor that travels beside a frame stands for. The last two kinds of frame are
// the link's own, and are not delivered.
enum class Attachment : std::uint8_t {
  none,
  descriptor,
  body,
  ring,     // The sender polls this ring, and small frames for it may go there.
  wake_up,  // There is no descriptor. A frame waits in the ring.
};
constexpr Attachment last_value(Attachment /*unused*/) { return Attachment::wake_up; }

// This precedes each frame on the wire.
struct FramePrefix {
  std::uint32_t sequence = 0;  // Counts the link's frames in one direction, and wraps.
  std::uint32_t head_size = 0;
  std::uint64_t body_size = 0;
  Attachment attachment = Attachment::none;
};

void check_frame_size(std::uint64_t head_size, std::uint64_t body_size);

// Returns the encoded prefix and head of a frame. The body must follow, unless it is attached.
std::string frame_opening(std::uint32_t sequence, const Frame& frame,
                          Attachment attachment = Attachment::none);

// Given a frame's head and its body's size, returns the memory that the body is to be read into. If
// that is empty, new memory is allocated.
using Placer = std::function<Bytes(std::string_view head, std::size_t size)>;

// Cuts a byte stream into frames. Memory grows with the bytes that arrive, not with the sizes that
// a prefix claims.
class FrameDecoder {
 public:
  // Takes bytes from the front of `input`, up to the end of one frame.
  std::optional<Frame> feed(std::string_view& input);
  // It must be called before the end of the frame that the descriptor belongs to.
  void add_descriptor(Fd descriptor);

  // Keeps the memory of some large bodies for the next ones, since fresh pages are slow.
  void recycle_bodies();
  void place_bodies(Placer placer) { placer_ = std::move(placer); }

  bool is_within_frame() const { return prefix_.has_value(); }
  Attachment last_attachment() const { return last_attachment_; }

  // Frames may also come by another way, and are numbered together with these. `fetch` is called
  // when some are missing, and calls skip() for each that it finds.
  void on_gap(std::function<void()> fetch) { fetch_missing_ = std::move(fetch); }
  std::uint32_t expected_sequence() const { return expected_sequence_; }
  void skip() { ++expected_sequence_; }

  // These let a large body be read without a copy: read into the window, and then report how many
  // bytes came. The window is empty while no body is being read.
  std::span<std::byte> body_window();
  std::optional<Frame> body_filled(std::size_t count);

 private:
  struct Free {
    void operator()(void* block) const { std::free(block); }
  };

  Bytes place_body(std::size_t size);
  void grow_body(std::size_t size);
  Bytes take_body();
  Frame attach(Frame frame, const FramePrefix& prefix);

  std::optional<BufferPool> buffer_pool_;
  std::deque<Fd> descriptors_;
  std::uint32_t expected_sequence_ = 0;
  std::function<void()> fetch_missing_;
  Attachment last_attachment_ = Attachment::none;
  std::string prefix_bytes_;
  std::optional<FramePrefix> prefix_;
  std::string head_;
  std::unique_ptr<std::byte, Free> body_;
  Placer placer_;
  Bytes placed_;  // If this is set, it is used instead of `body_`.
  std::size_t body_capacity_ = 0;
  std::size_t body_received_ = 0;
};

}  // namespace roost::net
