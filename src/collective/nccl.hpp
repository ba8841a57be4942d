#pragma once

// Wraps NCCL and RCCL, which Roost uses only to move bytes between GPUs. Their errors are thrown as
// Fault::system.

#include <cstdint>
#include <future>
#include <memory>
#include <mutex>
#include <span>
#include <stop_token>
#include <string>

#include "base/library.hpp"
#include "collective/nccl_api.hpp"
#include "collective/protocol/gpu_schedule.hpp"
#include "device/device.hpp"

namespace roost::collective {

class Nccl : public api::NcclTable {
 public:
  // Returns the library for this process's GPU platform. Throws if there is none.
  static const Nccl& get();
  explicit Nccl(const Library& library);

  int version() const { return version_; }
  std::string describe() const;

  // Returns NCCL's unique id for a new communicator. This process must be one of its ranks.
  std::string make_communicator_id(int gpu) const;
  // Checks the status of a call. Returns false while the work is in progress, and throws on an
  // error.
  bool is_done(int status, std::string_view action) const;
  // Tells whether the communicator has finished connecting, or launching its last group. It must be
  // called on the thread that began that work.
  bool is_settled(api::Handle communicator) const;

 private:
  std::string path_;
  int version_ = 0;
};

// An NCCL communicator that can always be aborted. Only abort() blocks, unless the driver does. It
// is for one thread at a time.
//
// A helper thread connects and aborts it, because some versions of NCCL wait for the peers in both
// calls even in non-blocking mode.
class Communicator {
 public:
  // Any thread may request a stop of `abort_source` to begin the abort. That frees a thread that is
  // stuck behind a transfer, and makes every call except abort() throw Fault::timeout.
  Communicator(int gpu, std::string communicator_id, std::uint32_t rank, std::uint32_t ranks,
               std::stop_source abort_source = {});
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  const std::string& communicator_id() const { return communicator_id_; }
  std::uint32_t rank() const { return rank_; }
  std::uint32_t ranks() const { return ranks_; }

  // Tells whether it is connected, and its last group has reached the stream. Until then, neither
  // the communicator nor its stream may be given more work.
  bool is_settled();
  // Tells whether the stream's work has finished too.
  bool is_idle();
  // Launches the operations as one group. Between two ranks, sends and receives match in order.
  void begin(std::span<const P2pOp> ops);
  device::Stream& stream() { return *stream_; }

  // Once this returns, NCCL no longer touches the memory of any operation. If that takes longer
  // than `timeout`, it throws Fault::gpu, and kills the process if it is still alive after as long
  // again.
  void abort(Duration timeout);

 private:
  void throw_if_aborted() const;

  const Nccl& nccl_ = Nccl::get();
  int gpu_;
  std::string communicator_id_;
  std::uint32_t rank_;
  std::uint32_t ranks_;
  std::shared_ptr<device::Stream> stream_;
  std::stop_source abort_source_;
  // Each call that uses the handle holds this, because the abort frees the handle.
  std::shared_ptr<std::mutex> handle_mutex_ = std::make_shared<std::mutex>();
  std::future<api::Handle> connected_;
  std::future<void> ended_;
  api::Handle handle_ = nullptr;  // Null until it is connected.
  bool is_launching_ = false;
};

// Tests NCCL: connects the ranks and has each send a few bytes to the next. Throws if that fails.
void try_nccl(int gpu, const std::string& communicator_id, std::uint32_t rank, std::uint32_t ranks,
              Duration timeout);

}  // namespace roost::collective
