#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <stop_token>
#include <string>
#include <vector>

#include "collective/attempt.hpp"
#include "collective/tree_reduce.hpp"
#include "net/listener.hpp"

namespace roost::collective {

// Carries all-reduces between replicas. It outlives changes of membership: aborting one costs
// nothing but the links, and the next epoch dials anew.
class Exchange {
 public:
  // Runs on the loop's thread. An all-reduce that lacks a link waits until it is aborted.
  using OnBroken = std::function<void(std::uint64_t epoch, std::uint32_t rank, const Error&)>;

  Exchange(net::EventLoop& loop, const net::Address& address, net::Token token, OnBroken on_broken);

  void start() { listener_.start(); }
  const net::Address& address() const { return listener_.address(); }

  // Blocks, for one thread at a time. Fills `result` with the sum of all ranks' partial sums, and
  // returns their notes. At a stop it throws Fault::aborted at once.
  //
  // After a success, neither `sums` nor `result` may change until every rank has succeeded or
  // the links are hung up: pieces are sent from where they lie.
  std::vector<Bytes> all_reduce(const Attempt& attempt, std::uint32_t rank,
                                const std::vector<net::Address>& ranks, const PartialSums& sums,
                                const Bytes& note, const Bytes& result,
                                const std::stop_token& stop);

  // On the thread that calls all_reduce. Drops the links, unless they belong to `epoch`.
  void hang_up_unless(std::uint64_t epoch);

 private:
  struct Label {
    Attempt attempt;
    std::uint32_t from = 0;
    Piece piece;
  };
  struct Parcel {
    Label label;
    Bytes body;
  };

  void dial(std::uint64_t epoch, std::uint32_t rank, const std::vector<net::Address>& ranks);
  void on_frame(net::Frame frame);
  void advance_locked(const Attempt& attempt);
  Parcel next_parcel(const Attempt& attempt, const std::stop_token& stop);

  net::EventLoop& loop_;
  net::Token token_;
  OnBroken on_broken_;
  net::Listener listener_;

  // Each rank sends on links that it dialled, and receives on links that it accepted.
  std::uint64_t links_epoch_ = 0;
  std::vector<net::LinkPtr> links_;

  // Only the newest attempt's parcels are kept: once anybody has moved on, an older attempt is
  // either complete everywhere or abandoned.
  std::mutex mutex_;
  std::condition_variable_any arrived_;
  Attempt newest_;
  std::deque<Parcel> parcels_;
};

}  // namespace roost::collective
