#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rdma/connection.hpp"
#include "rdma/paths.hpp"

namespace roost::rdma {

// Reads and writes the buffers of one owner. One thread may use it at a time, and its calls block.
// After an error it is unusable, and does not touch the local memory again.
class Channel {
 public:
  Channel(net::EventLoop& loop, const net::Address& owner, const net::Token& token,
          Paths paths = Paths::usual());

  // Runs the transfers in any order, and returns the slowest path that one of them took.
  Path run(std::span<const Transfer> transfers, const WaitLimits& limits);
  void drop(std::uint64_t key, const WaitLimits& limits);
  bool is_usable() const { return !connection_.is_closed(); }

 private:
  void greet(const WaitLimits& limits);
  void try_verbs(const WaitLimits& limits);
  // Returns the transfers whose GPU memory it could not map.
  std::vector<Transfer> copy_directly(std::span<const Transfer> transfers,
                                      const WaitLimits& limits);
  bool copy_pinned(const Transfer& transfer, const Reply& pinned, const WaitLimits& limits);
  // Returns false if the transfers must go by TCP instead.
  bool copy_by_verbs(std::span<const Transfer> transfers, const WaitLimits& limits);
  void copy_by_tcp(std::span<const Transfer> transfers, const WaitLimits& limits);
  [[noreturn]] void fail(const Error& error);

  net::Address owner_;
  Paths paths_;
  Connection connection_;
  bool has_greeted_ = false;
  std::optional<ProcessInfo> local_owner_;
  std::unique_ptr<QueuePair> queues_;
  Time next_try_;
  std::string why_no_verbs_;
};

}  // namespace roost::rdma
