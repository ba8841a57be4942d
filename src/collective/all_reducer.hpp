#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <set>
#include <stop_token>
#include <thread>
#include <vector>

#include "collective/gpu_reducer.hpp"
#include "collective/transport.hpp"
#include "collective/watchdog.hpp"

namespace roost::collective {

// Runs one rank's all-reduces. A sum on GPUs goes through NCCL if all ranks can use it (see
// GpuReducer). Any other sum runs a TreeReduce over the Transport. Both give the same bits.
class AllReducer {
 public:
  struct Call {
    Attempt attempt;
    std::uint64_t kind = 0;  // Ranks that differ in this are running different code.
    std::uint32_t rank = 0;
    ReduceArgs args;
  };

  AllReducer(net::EventLoop& loop, const net::Address& address, net::Token token,
             bool shares_memory, Transport::OnBroken on_broken, Duration link_timeout = {},
             NcclSettings nccl = NcclSettings::from_environment());

  void start() { transport_.start(); }
  const Endpoint& endpoint() const { return transport_.endpoint(); }

  // These may be called from any thread.

  // Returns memory that the ranks on this host can read without a copy.
  Bytes allocate(std::size_t size) { return transport_.allocate(size); }
  void free(const Bytes& memory) { transport_.free(memory); }
  // Call this after advancing the InputProgress of a running all-reduce.
  void wake() { transport_.wake(); }
  // Tells which path the newest sum on a GPU took.
  SumPath path() const;

  // The rest is for one thread at a time.

  // Allocates what all-reduces on that GPU need, which the first of them would otherwise do.
  void prepare(int gpu) { resources_for(gpu); }
  bool may_use_nccl(const ReduceArgs& args) const;
  // Switches to a new set of ranks.
  void enter(std::uint64_t epoch, const std::vector<Endpoint>& ranks);
  // Has NCCL connect in the background, before the epoch's first all-reduce. That one connects
  // instead, unless all ranks call this.
  void connect_early(int gpu, std::uint32_t rank);
  std::uint64_t epoch() const { return transport_.epoch(); }

  // Blocks until the result holds the sum of all ranks' nodes, and returns each rank's note. Throws
  // Fault::aborted if it is stopped, or if another rank has given this attempt up.
  std::vector<Bytes> all_reduce(Call call, const InputProgress& input, const std::stop_token& stop);
  // After all_reduce() has thrown, unsent messages may still point into the caller's memory. Call
  // this before changing that memory.
  void release_inputs() { transport_.copy_queued_bodies(); }

 private:
  struct DeviceResources {
    std::unique_ptr<device::Stream> watching;  // For the InputWatch.
    std::unique_ptr<GpuReducer> reducer;       // Null on the CPU, as is the watchdog.
    // A rank that is stuck in the GPU's driver still sends heartbeats, so it must notice by itself.
    std::unique_ptr<Watchdog> watchdog;
  };
  struct Operation {
    Transport::Header header;  // The template for all messages that this rank sends.
    const InputProgress& input;
    InputWatch watch;
    std::stop_token stop;
    Watchdog* watchdog = nullptr;
  };

  std::unique_ptr<Watchdog> watchdog_for(GpuReducer& reducer, int gpu) const;
  DeviceResources& resources_for(std::optional<int> gpu);
  std::optional<std::vector<Bytes>> sum_on_gpus(int gpu, const ReduceArgs& args,
                                                Operation& operation);
  std::vector<Bytes> sum_over_links(ReduceArgs args, Operation& operation);
  void wait(bool briefly);
  std::optional<Transport::Message> next_message(const Operation& operation,
                                                 const Transport::Awaits& awaits);

  Transport transport_;
  std::set<std::uint64_t> rank_ids_;
  Bytes stage_;
  NcclSettings nccl_;
  std::map<std::optional<int>, DeviceResources> resources_;  // By GPU.
  std::atomic<const GpuReducer*> newest_reducer_ = nullptr;
  std::jthread connecting_;  // It counts as the one thread until it is joined.
};

}  // namespace roost::collective
