#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <set>
#include <stop_token>
#include <vector>

#include "base/watchdog.hpp"
#include "collective/attempt.hpp"
#include "collective/endpoint.hpp"
#include "collective/gpu_reducer.hpp"
#include "collective/shared_regions.hpp"
#include "collective/tree_reduce.hpp"
#include "net/listener.hpp"
#include "net/pump.hpp"

namespace roost::collective {

// Carries all-reduces between replicas. It outlives changes of membership: aborting one costs
// nothing but the links, and the next epoch dials anew.
class Exchange {
 public:
  // Runs on the loop's thread. An all-reduce that lacks a link waits until it is aborted.
  using OnBroken = std::function<void(std::uint64_t epoch, std::uint32_t rank, const Error&)>;

  struct Call {
    Attempt attempt;
    std::uint64_t kind = 0;  // Ranks that differ in this are running different code.
    std::uint32_t rank = 0;
    Terms terms;
  };

  Exchange(net::EventLoop& loop, const net::Address& address, net::Token token, bool shares_memory,
           OnBroken on_broken, Duration link_timeout = {},
           const NcclSettings& nccl = NcclSettings::usual());

  void start();
  const Endpoint& endpoint() const { return endpoint_; }

  // Any thread. Ranks on this host read addends from such memory without a copy.
  Bytes allocate(std::size_t size);
  void free(const Bytes& memory) { regions_.free(memory); }
  // Once a Supply has been raised.
  void wake() { doorbell_.ring(); }
  // Of the newest sum on a GPU.
  SumPath path() const;

  // The rest is for one thread at a time.

  // Takes what all-reduces on that GPU need now, rather than at the first.
  void prepare(int gpu) { equipment_for(gpu); }
  // Whether an all-reduce on those terms may use NCCL.
  bool may_use_nccl(const Terms& terms) const;
  // Drops the links of an earlier epoch, with all that they have yet to send.
  void enter(std::uint64_t epoch, std::vector<Endpoint> ranks);
  std::uint64_t epoch() const { return epoch_; }

  // Blocks. Fills the result with the sum of all ranks' nodes, and returns their notes. Throws
  // Fault::aborted at a stop, or if a rank has gone on to a later attempt without finishing this.
  std::vector<Bytes> all_reduce(Call call, const Supply& supply, const std::stop_token& stop);
  // After a throw, what has yet to be sent may still lie in the caller's memory.
  void let_go_of_nodes();

 private:
  struct Label {
    Attempt attempt;
    std::uint64_t kind = 0;
    std::uint32_t from = 0;
    Piece piece;
    std::optional<Place> place;
    bool is_word = false;  // The body is one, and there is no piece.
  };
  struct Parcel {
    Label label;
    Bytes body;
  };
  // Each rank sends on links that it dialled, and receives on links that it accepted.
  struct Route {
    net::LinkPtr link;
    bool near = false;
    std::set<std::uint32_t> regions_sent;
  };

  struct Equipment {
    std::unique_ptr<device::Stream> watching;
    std::unique_ptr<GpuReducer> reducer;  // Null on the CPU, like the next.
    // The lighthouse sees nothing wrong with a rank whose all-reduce is stuck in the driver.
    std::unique_ptr<Watchdog> watchdog;
  };
  struct Operation {
    Label label;  // Of all that this rank sends.
    const Supply& supply;
    SupplyWatch watch;
    std::stop_token stop;
    Watchdog* watchdog = nullptr;
  };
  using Awaits = std::function<bool(std::uint32_t rank)>;

  std::unique_ptr<Watchdog> watchdog_for(GpuReducer& reducer, int gpu) const;
  Equipment& equipment_for(std::optional<int> gpu);
  std::optional<std::vector<Bytes>> sum_on_gpus(const Terms& terms, Operation& operation);
  std::vector<Bytes> sum_over_links(Terms terms, Operation& operation);
  void wait(bool briefly);
  net::LinkHandlers inbound_handlers();
  bool is_near(const Endpoint& other) const;
  void send(std::uint32_t to, Label label, Bytes body);
  void on_frame(net::Frame frame);
  std::optional<Parcel> next_parcel(const Operation& operation, const Awaits& awaits);

  net::EventLoop& loop_;
  net::Token token_;
  OnBroken on_broken_;
  Duration link_timeout_;
  net::Pump pump_{loop_};
  Doorbell doorbell_;
  net::Listener listener_;
  net::Listener local_listener_;
  Endpoint endpoint_;
  SharedRegions regions_{endpoint_.id};
  Bytes stage_;
  NcclSettings nccl_;
  std::map<std::optional<int>, Equipment> equipment_;
  std::atomic<const GpuReducer*> newest_reducer_ = nullptr;

  std::uint64_t epoch_ = 0;
  std::vector<Endpoint> ranks_;
  std::vector<Route> routes_;

  // Only the newest epoch's parcels are kept, and no rank can be more than an attempt ahead.
  std::mutex mutex_;
  std::uint64_t newest_epoch_ = 0;
  std::map<Attempt, std::deque<Parcel>> parcels_;
  std::map<std::uint32_t, Attempt> reached_;  // By rank.
};

}  // namespace roost::collective
