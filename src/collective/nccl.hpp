#pragma once

// NCCL and RCCL, as a way to move bytes between GPUs. What they report is a Fault::system.

#include <cstdint>
#include <future>
#include <memory>
#include <mutex>
#include <span>
#include <stop_token>
#include <string>

#include "base/library.hpp"
#include "collective/nccl_api.hpp"
#include "device/device.hpp"

namespace roost::collective {

class Nccl : public api::NcclTable {
 public:
  // That of this process's platform. Throws why there is none.
  static const Nccl& get();
  explicit Nccl(const Library& library);

  int version() const { return version_; }
  std::string describe() const;

  // For the ranks of a new communicator. This process must be one of them.
  std::string invite(int gpu) const;
  // False while the work goes on.
  bool is_done(int status, std::string_view action) const;
  // Whether its set-up, or the launch of its last group, is over. For the thread that began that.
  bool is_settled(api::Handle communicator) const;

 private:
  std::string path_;
  int version_ = 0;
};

struct Move {
  enum class Way : std::uint8_t { send, receive };

  Way way = Way::send;
  std::uint32_t peer = 0;
  Bytes memory;
};

// No call but abort() blocks, unless the driver does. For one thread at a time. A thread of its own
// sets it up and aborts it, since some versions block in both for peers, whatever they are asked.
class Communicator {
 public:
  // Any thread may request a stop of `ending`. That begins the abort, which frees a thread that is
  // stuck behind a move, and makes all calls but abort() throw a Fault::timeout.
  Communicator(int gpu, std::string invitation, std::uint32_t rank, std::uint32_t ranks,
               std::stop_source ending = {});
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  const std::string& invitation() const { return invitation_; }

  // Whether the set-up and all moves are over. Until then, neither this object nor the stream may
  // be given more.
  bool is_idle();
  // Between two ranks, sends meet receives in their order.
  void begin(std::span<const Move> moves);
  device::Stream& stream() { return *stream_; }

  // After it, no memory of any move is touched. If that takes longer than `patience`, it throws a
  // Fault::gpu, and the process is killed should it not have ended after as long again.
  void abort(Duration patience);

 private:
  bool is_settled();
  void throw_if_ending() const;

  const Nccl& nccl_ = Nccl::get();
  int gpu_;
  std::string invitation_;
  std::shared_ptr<device::Stream> stream_;
  std::stop_source ending_;
  // Held in each call that takes the handle, since the abort frees that.
  std::shared_ptr<std::mutex> handle_mutex_ = std::make_shared<std::mutex>();
  std::future<api::Handle> connected_;
  std::future<void> ended_;
  api::Handle handle_ = nullptr;  // Once it is connected.
  bool is_launching_ = false;
};

// Connects the ranks, and has each send a few bytes to the next. Throws what goes wrong.
void try_nccl(int gpu, const std::string& invitation, std::uint32_t rank, std::uint32_t ranks,
              Duration timeout);

}  // namespace roost::collective
