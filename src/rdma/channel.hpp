#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rdma/conversation.hpp"
#include "rdma/paths.hpp"

namespace roost::rdma {

// Reads and writes the buffers of one owner. For one thread at a time. Its calls block. After an
// error it is of no use, and touches the local memory no more.
class Channel {
 public:
  Channel(net::EventLoop& loop, const net::Address& owner, const net::Token& token,
          Paths paths = Paths::usual());

  // In any order. Returns the worst path that one of them took.
  Path run(std::span<const Transfer> transfers, const Patience& patience);
  void drop(std::uint64_t key, const Patience& patience);
  bool is_of_use() const { return !conversation_.is_over(); }

 private:
  void greet(const Patience& patience);
  void try_verbs(const Patience& patience);
  // Returns those whose memory, on a GPU, it could not reach.
  std::vector<Transfer> copy_directly(std::span<const Transfer> transfers,
                                      const Patience& patience);
  bool copy_pinned(const Transfer& transfer, const Reply& pinned, const Patience& patience);
  // False if TCP must do it.
  bool leave_to_nic(std::span<const Transfer> transfers, const Patience& patience);
  void carry(std::span<const Transfer> transfers, const Patience& patience);
  [[noreturn]] void fail(const Error& error);

  net::Address owner_;
  Paths paths_;
  Conversation conversation_;
  bool has_greeted_ = false;
  std::optional<ProcessCard> neighbour_;
  std::unique_ptr<QueuePair> queues_;
  Time next_try_;
  std::string why_no_verbs_;
};

}  // namespace roost::rdma
