#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "collective/protocol/attempt.hpp"
#include "collective/protocol/endpoint.hpp"
#include "collective/protocol/tree_reduce.hpp"
#include "collective/shared_regions.hpp"
#include "net/listener.hpp"
#include "net/pump.hpp"

namespace roost::collective {

// Moves the messages of all-reduces between ranks: over TCP between hosts, and as references into
// shared memory within a host. Each rank sends on the links that it dialled, and receives on the
// links that it accepted. A link is dialled at its first use, and outlasts a change of the ranks
// if it is in good order. Its receiver drops what is left of an aborted all-reduce.
class Transport {
 public:
  // Runs on the loop's thread. An all-reduce that has lost a link waits until it is aborted.
  using OnBroken = std::function<void(std::uint64_t epoch, std::uint32_t rank, const Error&)>;
  // Tells whether the running all-reduce still needs a message from that rank.
  using Awaits = std::function<bool(std::uint32_t rank)>;

  struct Header {
    Attempt attempt;
    std::uint64_t kind = 0;  // A hash of the arguments that must be the same on all ranks.
    std::uint32_t from = 0;
    Piece piece;
    std::optional<RegionRef> place;  // Set if the body is in shared memory and not in the frame.
    bool is_agreement = false;       // The body is an AgreementMessage, and `piece` is unused.
  };
  struct Message {
    Header header;
    Bytes body;
  };

  Transport(net::EventLoop& loop, const net::Address& address, net::Token token, bool shares_memory,
            OnBroken on_broken, Duration link_timeout);

  void start();
  const Endpoint& endpoint() const { return endpoint_; }

  // These may be called from any thread.

  // Returns memory that the ranks on this host can read without a copy.
  Bytes allocate(std::size_t size);
  void free(const Bytes& memory) { regions_.free(memory); }
  bool is_shared(const Bytes& memory) { return regions_.locate(memory).has_value(); }
  // Makes wait() return.
  void wake() { doorbell_.ring(); }

  // The rest is for one thread at a time.

  void enter(std::uint64_t epoch, const std::vector<Endpoint>& ranks);
  std::uint64_t epoch() const { return epoch_; }
  std::uint32_t ranks() const { return static_cast<std::uint32_t>(routes_.size()); }
  const Topology& topology() const { return topology_; }
  // Of this rank's links, as far as they have connected.
  Duration longest_round_trip() const { return longest_round_trip_; }

  void send(std::uint32_t to, Header header, Bytes body);
  // Returns the next message of that attempt, if one has arrived. Throws Fault::aborted if an
  // awaited rank has gone on to a later attempt.
  std::optional<Message> receive(const Attempt& attempt, const Awaits& awaits);
  // Reads the links on the calling thread until a message arrives, wake() is called, or time is up.
  void wait(Duration timeout) { pump_.wait(doorbell_, timeout); }
  // Copies the bodies that are still queued, so that the caller may change its memory.
  void copy_queued_bodies();

 private:
  struct Route {
    Endpoint peer;
    net::LinkPtr link;
    std::set<std::uint32_t> regions_sent;  // The peer already has the descriptors of these.
  };

  net::LinkHandlers inbound_handlers();
  void drop_older_epochs(const std::vector<Endpoint>& ranks);
  bool is_on_this_host(const Endpoint& peer) const;
  void dial(std::uint32_t rank);
  void on_frame(net::Frame frame);

  net::EventLoop& loop_;
  net::Token token_;
  OnBroken on_broken_;
  Duration link_timeout_;
  net::Pump pump_{loop_, std::chrono::milliseconds(1)};
  Doorbell doorbell_;
  net::Listener listener_;
  net::Listener local_listener_;
  Endpoint endpoint_;
  SharedRegions regions_{endpoint_.id};

  std::uint64_t epoch_ = 0;
  std::vector<Route> routes_;  // By rank.
  Topology topology_;
  std::atomic<Duration> longest_round_trip_;

  std::mutex links_mutex_;
  // The links that have not broken, with the epoch and the rank that they serve.
  std::map<net::LinkPtr, std::pair<std::uint64_t, std::uint32_t>> links_;

  // The inbox is bounded, because only the newest epoch's messages are kept and no rank can be more
  // than one attempt ahead.
  std::mutex mutex_;
  std::uint64_t newest_epoch_ = 0;
  std::map<Attempt, std::deque<Message>> inbox_;
  std::map<std::uint32_t, Attempt> reached_;  // The attempt of each rank's newest message.
};

}  // namespace roost::collective
