#pragma once

#include <cstdint>
#include <deque>

#include "net/frame.hpp"

namespace roost::net {

// One end of an ordered stream of frames that outlasts the links which carry it. It does no I/O.
//
// A link can break with frames in flight, and the sender cannot tell which of them arrived. So
// frames are numbered from 0, and the sender keeps each until it is acknowledged. Each new link
// begins again with the first unconfirmed frame, and the receiver drops those that it already has.
class ReliableStream {
 public:
  // The credit of the original senders bounds how much is kept.
  void add(Frame frame) { unconfirmed_.push_back(std::move(frame)); }
  // Records that the other end has received this many frames. Throws if so many were never sent.
  void confirm(std::uint64_t count);
  std::uint64_t confirmed() const { return confirmed_; }
  const std::deque<Frame>& unconfirmed() const { return unconfirmed_; }

  // Returns false for a repeat, and throws at a gap.
  bool receive(std::uint64_t number, const Frame& frame);
  // Tells whether the other end is keeping so much that it should not have to wait for a heartbeat.
  bool owes_ack() const;
  // Returns the number of frames received, to be sent to the other end.
  std::uint64_t take_ack();

 private:
  std::deque<Frame> unconfirmed_;
  std::uint64_t confirmed_ = 0;
  std::uint64_t received_ = 0;
  std::uint64_t owed_ = 0;
};

}  // namespace roost::net
