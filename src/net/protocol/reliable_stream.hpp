#pragma once

#include <cstdint>
#include <deque>

#include "net/frame.hpp"

namespace roost::net {

// One end of an ordered stream of frames that outlasts the links which carry it. Frames are
// numbered from 0. Each new link begins again at the first that is unconfirmed, and the receiver
// drops what it has had. No I/O.
class ReliableStream {
 public:
  // The senders' credit bounds what is kept.
  void add(Frame frame) { unconfirmed_.push_back(std::move(frame)); }
  // The other end has had this many. Throws if they were never sent.
  void confirm(std::uint64_t count);
  std::uint64_t confirmed() const { return confirmed_; }
  const std::deque<Frame>& unconfirmed() const { return unconfirmed_; }

  // False for a repeat. Throws at a gap.
  bool receive(std::uint64_t number, const Frame& frame);
  // Whether the other end keeps so much that it should not have to wait for a heartbeat.
  bool owes_ack() const;
  // How many have been received.
  std::uint64_t take_ack();

 private:
  std::deque<Frame> unconfirmed_;
  std::uint64_t confirmed_ = 0;
  std::uint64_t received_ = 0;
  std::uint64_t owed_ = 0;
};

}  // namespace roost::net
