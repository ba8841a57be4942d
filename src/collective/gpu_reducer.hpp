#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "collective/nccl.hpp"
#include "collective/protocol/gpu_schedule.hpp"
#include "collective/protocol/nccl_agreement.hpp"

namespace roost::collective {

struct NcclSettings {
  bool is_allowed = true;
  // How long NCCL may take to connect, or to move data for which every rank is ready.
  Duration timeout = std::chrono::seconds(60);
  Duration abort_timeout = std::chrono::seconds(20);
  // The size of the receive buffer on the GPU. It must be the same on all ranks.
  std::size_t inbox_size = std::size_t{64} << 20;
  std::string host;

  // Reads NCCL_HOSTID, ROOST_NCCL and ROOST_NCCL_TIMEOUT.
  static NcclSettings from_environment();
};

// Tells whether a rank's newest sum with other ranks went through NCCL.
struct SumPath {
  // Why it was staged through the host instead. It is empty if the sum went through NCCL, and null
  // if there has been no sum since the ranks changed.
  std::optional<std::string> why_staged;
  std::uint64_t nccl_bytes = 0;  // All that NCCL has sent for this rank so far.
};

// Runs one rank's all-reduces that stay on GPUs, by driving an NcclAgreement and a GpuSchedule.
// NCCL only moves the data, because the order of its own sums depends on the number of ranks. After
// NCCL has failed, the ranks use Roost's links for a while. It is for one thread at a time.
class GpuReducer {
 public:
  // Carries the agreement's messages between the ranks of one all-reduce.
  struct ControlChannel {
    std::uint32_t rank = 0;
    std::uint32_t ranks = 0;
    std::function<void(const AgreementMessage&)> broadcast;
    // Passes the messages that have arrived to the agreement, up to the first FallBack. Throws
    // Fault::aborted if the all-reduce was stopped.
    std::function<void(NcclAgreement&)> poll;
    // Waits until a message arrives or the input advances, or with `briefly` only for a moment.
    std::function<void(bool briefly)> wait;
  };

  GpuReducer(int gpu, const NcclSettings& settings);
  GpuReducer(const GpuReducer&) = delete;
  GpuReducer& operator=(const GpuReducer&) = delete;
  ~GpuReducer();

  // Returns each rank's note, or null if all ranks are to sum over the links. With an empty result
  // it only begins to connect, and does not wait for that.
  std::optional<std::vector<Bytes>> all_reduce(const ReduceArgs& args, const InputProgress& input,
                                               InputWatch& watch, const ControlChannel& control);
  // Forgets any failure of NCCL, and a communicator that cannot serve on.
  void on_new_ranks(bool has_newcomer);

  // Begins to abort NCCL if an all-reduce has given it work, which then sees that as a failure of
  // NCCL. This and path() may be called from any thread.
  void interrupt();
  SumPath path() const;

 private:
  class Run;

  std::string reason_to_fall_back(const ControlChannel& control) const;
  std::stop_source new_abort_source();
  void set_busy(bool is_busy);
  void note_path(std::optional<std::string> why_staged, std::size_t sent = 0);
  void abort_unless_idle();
  void abort_communicator();

  int gpu_;
  NcclSettings settings_;
  // A rank that is alone adds in this stream. Otherwise it tells how far NCCL's stream has got.
  std::unique_ptr<device::Stream> own_stream_;
  Bytes inbox_;
  std::optional<Communicator> communicator_;
  std::uint32_t neighbours_ = 0;  // These two are explained in agreement::Join.
  std::uint64_t sums_ = 0;

  std::string failure_;
  Time next_try_;
  Duration backoff_{};

  mutable std::mutex mutex_;
  std::stop_source abort_source_;  // Requesting its stop aborts the communicator.
  bool is_busy_ = false;           // Written only by the all-reduce's thread.
  SumPath path_;
};

}  // namespace roost::collective
