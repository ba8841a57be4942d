#include "actor/packets.hpp"

#include <utility>

#include "net/codec.hpp"

namespace roost::actor {

net::Frame frame_of(const Packet& packet, Bytes body) {
  return {net::encode(packet), std::move(body)};
}

Packet packet_of(const net::Frame& frame) { return net::decode<Packet>(frame.head); }

Bytes body_of(const Output& output) { return Bytes::copy_of(net::encode(output)); }

Output output_of(const Bytes& body) { return net::decode<Output>(body.chars()); }

std::vector<Bytes> split_body(const Replies& replies, const Bytes& body) {
  std::vector<Bytes> bodies;
  bodies.reserve(replies.parts.size());
  std::size_t offset = 0;
  if (body.empty()) return std::vector<Bytes>(replies.parts.size());  // Also if it was lost.
  for (const Replies::Part& part : replies.parts) {
    if (part.size > body.size() - offset) throw Error(Fault::protocol, "a reply is cut short");
    bodies.push_back(body.slice(offset, part.size));
    offset += part.size;
  }
  return bodies;
}

}  // namespace roost::actor
