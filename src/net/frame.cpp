#include "net/frame.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"
#include "net/codec.hpp"
#include "net/shared_memory.hpp"

namespace roost::net {
namespace {

constexpr std::size_t prefix_size = 17;
constexpr std::size_t max_waiting_descriptors = 8;
constexpr std::size_t first_body_capacity = std::size_t{1} << 20;
constexpr std::size_t least_recycled_size = std::size_t{64} << 10;
constexpr std::size_t max_spares = 16;

// Moves bytes from `input` to `part`. Returns true once `part` has `size` bytes.
bool fill(std::string& part, std::size_t size, std::string_view& input) {
  const std::size_t count = std::min(size - part.size(), input.size());
  part += input.substr(0, count);
  input.remove_prefix(count);
  return part.size() == size;
}

}  // namespace

void check_frame_size(std::uint64_t head_size, std::uint64_t body_size) {
  if (head_size > max_head_size) {
    throw Error(Fault::limit, text("a message head of {} bytes passes the limit of {}", head_size,
                                   max_head_size));
  }
  if (body_size > max_body_size) {
    throw Error(Fault::limit, text("a message of {} bytes passes the limit of {}; send it in parts",
                                   body_size, max_body_size));
  }
}

std::string frame_opening(std::uint32_t sequence, const Frame& frame, Attachment attachment) {
  check_frame_size(frame.head.size(), frame.body.size());
  const auto head_size = static_cast<std::uint32_t>(frame.head.size());
  return encode(FramePrefix{sequence, head_size, frame.body.size(), attachment}) + frame.head;
}

std::optional<Frame> FrameDecoder::feed(std::string_view& input) {
  if (!prefix_) {
    if (!fill(prefix_bytes_, prefix_size, input)) return std::nullopt;
    const auto prefix = decode<FramePrefix>(std::exchange(prefix_bytes_, {}));
    if (prefix.sequence != expected_sequence_ && fetch_missing_) fetch_missing_();
    if (prefix.sequence != expected_sequence_) {
      throw Error(Fault::protocol, text("received frame {} where frame {} was due", prefix.sequence,
                                        expected_sequence_));
    }
    check_frame_size(prefix.head_size, prefix.body_size);
    ++expected_sequence_;
    prefix_ = prefix;
  }
  if (!fill(head_, prefix_->head_size, input)) return std::nullopt;
  if (prefix_->attachment == Attachment::body) {
    return attach({std::exchange(head_, {})}, std::exchange(prefix_, std::nullopt).value());
  }
  const auto window = body_window();
  const std::size_t count = std::min(window.size(), input.size());
  if (count > 0) std::memcpy(window.data(), input.data(), count);
  input.remove_prefix(count);
  return body_filled(count);
}

void FrameDecoder::add_descriptor(Fd descriptor) {
  if (descriptors_.size() >= max_waiting_descriptors) {
    throw Error(Fault::protocol, "a peer sent descriptors without messages");
  }
  descriptors_.push_back(std::move(descriptor));
}

Frame FrameDecoder::attach(Frame frame, const FramePrefix& prefix) {
  last_attachment_ = prefix.attachment;
  if (prefix.attachment == Attachment::none || prefix.attachment == Attachment::wake_up)
    return frame;
  if (descriptors_.empty()) throw Error(Fault::protocol, "a message lacks its descriptor");
  auto descriptor = std::make_shared<Fd>(std::move(descriptors_.front()));
  descriptors_.pop_front();
  if (!*descriptor) {
    // The descriptor did not fit into this process. The frame is delivered with an empty body, and
    // the link's other frames are unharmed.
    if (prefix.attachment == Attachment::body)
      warn(
          "a large message was lost, because this process has too many open files; raise the limit "
          "with `ulimit -n`");
  } else if (prefix.attachment == Attachment::body) {
    frame.body = map_shared(std::move(descriptor), prefix.body_size);
  } else {
    frame.descriptor = std::move(descriptor);
  }
  return frame;
}

void FrameDecoder::recycle_bodies() { buffer_pool_.emplace(max_spares); }

// Returns empty memory if the body is to go into a buffer that grows as it arrives.
Bytes FrameDecoder::place_body(std::size_t size) {
  Bytes place = placer_ ? placer_(head_, size) : Bytes();
  ROOST_ASSERT(place.empty() || place.size() == size);
  if (place.empty() && buffer_pool_ && size >= least_recycled_size && size <= first_body_capacity) {
    place = buffer_pool_->allocate(first_body_capacity).slice(0, size);
  }
  return place;
}

std::span<std::byte> FrameDecoder::body_window() {
  if (!prefix_ || head_.size() < prefix_->head_size || prefix_->body_size == 0) return {};
  const std::size_t size = prefix_->body_size;
  if (placed_.empty() && !body_) placed_ = place_body(size);
  if (!placed_.empty()) return {placed_.data() + body_received_, size - body_received_};
  if (body_received_ == body_capacity_) grow_body(size);
  return {body_.get() + body_received_, body_capacity_ - body_received_};
}

void FrameDecoder::grow_body(std::size_t size) {
  body_capacity_ = std::min(size, std::max(first_body_capacity, 2 * body_capacity_));
  // realloc moves the pages of a large block without copying them.
  std::byte* const old = body_.release();
  auto* const grown = static_cast<std::byte*>(std::realloc(old, body_capacity_));
  if (grown == nullptr) {
    std::free(old);
    throw Error(Fault::limit, text("no memory for a message of {} bytes", size));
  }
  body_.reset(grown);
}

Bytes FrameDecoder::take_body() {
  const std::span<std::byte> body(body_.get(), std::exchange(body_received_, 0));
  if (!placed_.empty()) return std::exchange(placed_, {});
  body_capacity_ = 0;
  return {std::move(body_), body};
}

std::optional<Frame> FrameDecoder::body_filled(std::size_t count) {
  ROOST_ASSERT(prefix_.has_value());
  body_received_ += count;
  if (body_received_ < prefix_->body_size) return std::nullopt;
  return attach({std::exchange(head_, {}), take_body()},
                std::exchange(prefix_, std::nullopt).value());
}

}  // namespace roost::net
