#pragma once

// NCCL and RCCL, as a way to move bytes between GPUs. What they report is a Fault::system.

#include <cstdint>
#include <memory>
#include <span>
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

// No call but abort() blocks. For one thread at a time.
class Communicator {
 public:
  Communicator(int gpu, std::string invitation, std::uint32_t rank, std::uint32_t ranks);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  const std::string& invitation() const { return invitation_; }

  // Whether the set-up is over, and all moves are in the stream. Until then, neither this object
  // nor the stream may be given more.
  bool poll();
  // Between two ranks, sends meet receives in their order.
  void begin(std::span<const Move> moves);
  device::Stream& stream() { return *stream_; }

  // After it, no memory of any move is touched. If that takes longer than `patience`, it throws a
  // Fault::gpu, and the process is killed should it not have ended after as long again.
  void abort(Duration patience);

 private:
  const Nccl& nccl_ = Nccl::get();
  int gpu_;
  std::string invitation_;
  std::shared_ptr<device::Stream> stream_;
  api::Handle handle_ = nullptr;
};

}  // namespace roost::collective
