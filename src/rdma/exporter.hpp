#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "net/listener.hpp"
#include "rdma/paths.hpp"
#include "rdma/protocol.hpp"

namespace roost::rdma {

// Lets other processes read and write exposed memory where it lies. What the kernel or the card
// does not do by itself is done on the loop's thread. The public functions are for any thread.
class Exporter {
 public:
  Exporter(net::EventLoop& loop, const net::Address& address, const net::Token& token,
           Paths paths = Paths::usual());

  void start() { listener_.start(); }
  Handle expose(Bytes memory, bool writable = false);
  // Transfers that are under way fail, or go on and keep the memory alive. Cards reach it until
  // the result is let go.
  std::shared_ptr<const Registration> withdraw(std::uint64_t key);

 private:
  struct Buffer {
    Bytes memory;
    bool writable = false;
    std::shared_ptr<const Registration> registration;
  };

  struct Client {
    std::vector<Bytes> pinned;
    std::unique_ptr<QueuePair> queues;
  };

  // Empty if it is refused.
  Bytes find(const Range& range, Refusal& refusal);
  Bytes place(std::string_view head, std::size_t size);
  void serve(const net::LinkPtr& link, const net::Frame& frame);
  // Returns the body of the reply.
  Bytes copy_by_tcp(const Range& range, const Bytes& arrived, Reply& reply);
  Reply pin(Client& client, const Range& range);
  Reply connect(Client& client, const QueueAddress& dialer) const;

  Paths paths_;
  net::Listener listener_;
  std::map<net::LinkPtr, Client> clients_;  // Loop thread.
  std::mutex mutex_;
  std::map<std::uint64_t, Buffer> buffers_;
  bool has_warned_ = false;
};

}  // namespace roost::rdma
