// A libFuzzer target for all that reads a peer's bytes: the handshake, frames, and their heads.

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "actor/packets.hpp"
#include "net/frame.hpp"
#include "net/protocol/handshake.hpp"

namespace {

using namespace roost;

void greet(net::Role role, std::string_view stream, std::size_t piece_size) {
  net::Handshake handshake(role, {"a token that the fuzzer cannot guess"}, {"address"},
                           std::string(net::Handshake::nonce_size, 'n'));
  // No input gets further than a wrong proof, so this takes at most a few pieces.
  while (!stream.empty()) {
    std::string_view piece = stream.substr(0, piece_size);
    stream.remove_prefix(piece.size());
    handshake.feed(piece);
    ROOST_ASSERT(!handshake.done());
  }
}

void read_head(const net::Frame& frame) {
  const actor::Packet packet = actor::packet_of(frame);
  ROOST_ASSERT(actor::frame_of(packet).head == frame.head);
  if (const auto* notice = std::get_if<actor::Notification>(&packet)) {
    if (const auto* replies = std::get_if<actor::Replies>(&notice->event)) {
      actor::split_body(*replies, frame.body);
    }
  }
}

void read_frames(std::string_view stream, std::size_t piece_size) {
  net::FrameDecoder decoder;
  while (!stream.empty()) {
    std::string_view piece = stream.substr(0, piece_size);
    stream.remove_prefix(piece.size());
    while (!piece.empty()) {
      if (const auto frame = decoder.feed(piece)) read_head(*frame);
    }
  }
}

}  // namespace

// The first byte chooses the reader, and the second how the stream is cut.
// NOLINTNEXTLINE(misc-use-internal-linkage)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size < 2) return 0;
  const std::string_view stream(reinterpret_cast<const char*>(data) + 2, size - 2);
  const std::size_t piece_size = 1 + (std::size_t{data[1]} * data[1]);
  try {
    switch (data[0] % 4) {
      case 0:
        greet(net::Role::dialer, stream, piece_size);
        break;
      case 1:
        greet(net::Role::acceptor, stream, piece_size);
        break;
      case 2:
        read_frames(stream, piece_size);
        break;
      default:
        read_head({std::string(stream), Bytes::copy_of(stream)});
    }
  } catch (const Error& error) {
    ROOST_ASSERT(error.kind() == Fault::protocol || error.kind() == Fault::limit ||
                 error.kind() == Fault::unauthorized);
  }
  return 0;
}
