#pragma once

#include <memory>
#include <stop_token>
#include <vector>

#include "net/link.hpp"
#include "rdma/handle.hpp"

namespace roost::rdma {

struct Read {
  Handle from;
  Bytes into;  // As large as the buffer.
};

// Reads the buffers of one owner. For one thread at a time, and of no use after an error.
class Reader {
 public:
  Reader(net::EventLoop& loop, const net::Address& owner, const net::Token& token,
         Duration idle_timeout);
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader();

  // Blocks. Only the calling thread writes to the targets, so none is touched after an error.
  void read(const std::vector<Read>& reads, const std::stop_token& stop);

 private:
  struct Arrivals;

  Bytes next_reply(const std::stop_token& stop);

  net::Address owner_;
  Duration idle_timeout_;
  std::shared_ptr<Arrivals> arrivals_;
  net::LinkPtr link_;
};

}  // namespace roost::rdma
