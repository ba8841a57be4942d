#pragma once

#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "base/buffer_pool.hpp"
#include "heal/payload.hpp"
#include "quorum/messages.hpp"
#include "rdma/exporter.hpp"

namespace roost::heal {

// One rank's side of the state transfers in which its replica is a donor. It copies its stripe of
// each payload, so that training can go on while the learner reads the copy. It hangs up on a
// learner that leaves too many stripes unread.
class Donor {
 public:
  // It runs on the loop's thread, if a link breaks before the learner has read the snapshot.
  using OnUndelivered = std::function<void(const quorum::TransferFailure&)>;

  Donor(net::EventLoop& loop, const net::Address& address, const net::Token& token,
        quorum::MemberId self, std::uint32_t rank, OnUndelivered on_undelivered,
        Duration link_timeout = {}, rdma::Paths paths = rdma::Paths::usual());

  void start() { exporter_.start(); }

  // These are for the trainer's thread. send_snapshot() copies in the background, so the parts must
  // not change until wait_for_snapshot() has returned.
  void send_snapshot(const std::vector<quorum::StateTransfer>& transfers, Payload snapshot);
  void wait_for_snapshot();
  bool is_donating();
  void publish(const Payload& update);

  // These may be called from any thread. prepare() faults in the memory for a snapshot's stripe in
  // the background, and calls `on_busy` from there when it begins and ends. A size of 0 frees that
  // memory.
  void prepare(std::size_t size, std::function<void(bool busy)> on_busy);
  void keep_only(const std::vector<std::uint64_t>& transfers);

 private:
  struct Outgoing {
    net::LinkPtr link;
    std::uint32_t stripe = 0;
    std::uint32_t stripes = 0;
    std::map<std::uint64_t, rdma::Handle> unread;  // The stripes that are exposed, by their keys.
    std::optional<std::uint64_t> snapshot_key;
    std::size_t snapshot_bytes = 0;  // Of all stripes.
  };

  // Provides memory for a stripe. If it returns too little, fresh memory is used.
  using Memory = std::function<Bytes(std::size_t size)>;

  void send_stripes(const std::vector<std::uint64_t>& transfers, const Payload& payload,
                    const Memory& memory);
  void on_ack(std::uint64_t transfer, const net::Frame& frame);
  void on_broken(std::uint64_t transfer, const Error& error);
  void withdraw(std::uint64_t key);
  void end_locked(std::uint64_t transfer);

  net::EventLoop& loop_;
  net::Token token_;
  quorum::MemberId self_;
  std::uint32_t rank_;
  OnUndelivered on_undelivered_;
  Duration link_timeout_;
  rdma::Exporter exporter_;

  std::mutex mutex_;
  std::map<std::uint64_t, Outgoing> outgoing_;  // By the transfer's id.
  std::vector<std::uint64_t> current_;
  std::optional<BufferPool> buffer_pool_;

  Bytes spare_;
  bool wants_spare_ = false;
  bool is_preparing_ = false;
  std::future<void> preparing_;

  std::future<void> copying_;
};

}  // namespace roost::heal
