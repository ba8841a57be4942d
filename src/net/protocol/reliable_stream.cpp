#include "net/protocol/reliable_stream.hpp"

#include "base/error.hpp"
#include "net/protocol/flow.hpp"

namespace roost::net {
namespace {

constexpr std::uint64_t bytes_per_ack = std::uint64_t{256} << 10;

}  // namespace

void ReliableStream::confirm(std::uint64_t count) {
  if (count > confirmed_ + unconfirmed_.size()) {
    throw Error(Fault::protocol, "a peer confirmed more than it was sent");
  }
  for (; confirmed_ < count; ++confirmed_) unconfirmed_.pop_front();
}

bool ReliableStream::receive(std::uint64_t number, const Frame& frame) {
  if (number > received_) throw Error(Fault::protocol, "a peer left out a frame");
  if (number < received_) return false;
  ++received_;
  owed_ += credit_cost(frame.head.size() + frame.body.size());
  return true;
}

bool ReliableStream::owes_ack() const { return owed_ >= bytes_per_ack; }

std::uint64_t ReliableStream::take_ack() {
  owed_ = 0;
  return received_;
}

}  // namespace roost::net
