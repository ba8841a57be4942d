#pragma once

#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "base/recycler.hpp"
#include "heal/shipment.hpp"
#include "quorum/messages.hpp"
#include "rdma/exporter.hpp"

namespace roost::heal {

// One rank's side of the lessons that its replica gives. It copies its stripes, so that training
// goes on while they are read, and hangs up on a learner that leaves too many unread.
class Donor {
 public:
  // On the loop's thread, if a link breaks before the learner has read the snapshot.
  using OnUndelivered = std::function<void(const quorum::Undelivered&)>;

  Donor(net::EventLoop& loop, const net::Address& address, const net::Token& token,
        quorum::MemberId self, std::uint32_t rank, OnUndelivered on_undelivered,
        Duration link_timeout = {}, rdma::Paths paths = rdma::Paths::usual());

  void start() { exporter_.start(); }

  // On the trainer's thread. offer() copies in the background: the parts must stay as they are
  // until settle() has returned.
  void offer(const std::vector<quorum::Lesson>& lessons, Shipment snapshot);
  void settle();
  bool is_teaching();
  void publish(const Shipment& update);

  // Any thread. prepare() gets the memory for a snapshot's stripe ready in the background, and says
  // from there when it begins and ends. With a size of 0 it lets that memory go.
  void prepare(std::size_t size, std::function<void(bool busy)> on_busy);
  void keep_only(const std::vector<std::uint64_t>& lessons);

 private:
  struct Feed {
    net::LinkPtr link;
    std::uint32_t stripe = 0;
    std::uint32_t stripes = 0;
    std::map<std::uint64_t, rdma::Handle> unread;  // By key.
    std::optional<std::uint64_t> snapshot_key;
  };

  using Memory = std::function<Bytes(std::size_t size)>;  // For a stripe. It may give too little.

  void ship(const std::vector<std::uint64_t>& lessons, const Shipment& shipment,
            const Memory& memory);
  void on_receipt(std::uint64_t lesson, const net::Frame& frame);
  void on_broken(std::uint64_t lesson, const Error& error);
  void withdraw(std::uint64_t key);
  void end_locked(std::uint64_t lesson);

  net::EventLoop& loop_;
  net::Token token_;
  quorum::MemberId self_;
  std::uint32_t rank_;
  OnUndelivered on_undelivered_;
  Duration link_timeout_;
  rdma::Exporter exporter_;

  std::mutex mutex_;
  std::map<std::uint64_t, Feed> feeds_;  // By lesson.
  std::vector<std::uint64_t> current_;
  std::optional<Recycler> recycler_;  // For updates, since fresh pages would hold up each step.

  Bytes spare_;
  bool wants_spare_ = false;
  bool is_preparing_ = false;
  std::future<void> preparing_;

  std::future<void> copying_;
};

}  // namespace roost::heal
