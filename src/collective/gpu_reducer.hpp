#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "collective/accord.hpp"
#include "collective/gpu_schedule.hpp"

namespace roost::collective {

struct NcclSettings {
  bool is_allowed = true;
  // For a set-up, or a turn that every rank is ready for.
  Duration timeout = std::chrono::seconds(60);
  Duration abort_timeout = std::chrono::seconds(20);
  std::size_t inbox_size = std::size_t{64} << 20;  // The same on all ranks.

  // From ROOST_NCCL and ROOST_NCCL_TIMEOUT.
  static NcclSettings usual();
};

// How a rank's newest sum with other ranks went.
struct SumPath {
  // Empty if it went through NCCL, and null if there has been none since the ranks changed.
  std::optional<std::string> why_staged;
  std::uint64_t nccl_bytes = 0;  // All that NCCL has sent for this rank so far.
};

// One rank's all-reduces that stay on GPUs. NCCL only moves the data: its own sums would depend on
// the number of ranks. For one thread at a time.
class GpuReducer {
 public:
  // The links between the ranks of one all-reduce.
  struct Talk {
    std::uint32_t rank = 0;
    std::uint32_t ranks = 0;
    std::function<void(const Word&)> tell_others;
    // Gives the accord what has come, up to a Declined. Throws Fault::aborted at a stop.
    std::function<void(Accord&)> listen;
    // Until a word comes or the supply grows, or only for a moment.
    std::function<void(bool briefly)> wait;
  };

  GpuReducer(int gpu, const NcclSettings& settings);
  GpuReducer(const GpuReducer&) = delete;
  GpuReducer& operator=(const GpuReducer&) = delete;
  ~GpuReducer();

  // Returns each rank's note, or null if all ranks are to sum over the links.
  std::optional<std::vector<Bytes>> all_reduce(const Terms& terms, const Supply& supply,
                                               SupplyWatch& watch, const Talk& talk);
  // The ranks have changed, which may have been why NCCL failed.
  void start_over();

  // Any thread. Begins to abort NCCL, which the all-reduce then takes for a failure of that.
  void interrupt();
  // Any thread.
  SumPath path() const;

 private:
  class Run;

  std::string reason_to_decline(const Talk& talk) const;
  std::stop_source fresh_ending();
  void note_path(std::optional<std::string> why_staged, std::size_t sent = 0);
  void disband();

  int gpu_;
  NcclSettings settings_;
  std::unique_ptr<device::Stream> own_stream_;  // For a rank that is alone.
  Bytes inbox_;
  std::optional<Communicator> communicator_;

  std::string failure_;
  Time next_try_;
  Duration rest_{};

  mutable std::mutex mutex_;
  std::stop_source ending_;  // Of the communicator.
  SumPath path_;
};

}  // namespace roost::collective
