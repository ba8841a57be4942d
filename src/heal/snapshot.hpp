#pragma once

#include <stop_token>
#include <vector>

#include "quorum/view.hpp"
#include "rdma/exporter.hpp"

namespace roost::heal {

// A replica's state at one step, as parts that only the trainer can interpret.
using Parts = std::vector<Bytes>;

// Lets joiners read a snapshot for as long as it exists. Nothing is copied: the parts are the live
// tensors, which cannot change before the step commits, and that needs the joiners' votes.
class Offer {
 public:
  Offer(rdma::Exporter& exporter, const quorum::Mark& state, const Parts& parts);
  Offer(const Offer&) = delete;
  Offer& operator=(const Offer&) = delete;
  ~Offer();

  // Of a buffer that lists the others.
  const rdma::Handle& handle() const { return handles_.back(); }

 private:
  rdma::Exporter& exporter_;
  std::vector<rdma::Handle> handles_;
};

// Blocks. Reads into fresh memory, so that a joiner never holds half of a state.
Parts pull(net::EventLoop& loop, const net::Token& token, const rdma::Handle& offer,
           const quorum::Mark& state, const std::stop_token& stop);

}  // namespace roost::heal
