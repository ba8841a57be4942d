// Blocking copies between any two memories.

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <mutex>

#include "device/device.hpp"
#include "device/parallel.hpp"

namespace roost::device {
namespace {

constexpr std::size_t staged_piece = std::size_t{2} << 20;
// One core copies at a fraction of the bus's speed, so each of these may have a thread.
constexpr std::size_t staged_block = 4 * staged_piece;

// While the GPU fills or empties one lane's pinned memory, the CPU does so for the other's.
class Stage {
 public:
  explicit Stage(const Device& device) {
    for (Lane& lane : lanes_) lane = {device.allocate_pinned(staged_piece), device.make_stream()};
  }

  void copy(const Bytes& to, const Bytes& from) {
    if (to.gpu() && from.gpu()) {
      lanes_[0].stream->copy(to, from);
    } else {
      for (std::size_t done = 0; done < to.size(); done += staged_piece) {
        const std::size_t size = std::min(staged_piece, to.size() - done);
        lanes_.at(done / staged_piece % 2).begin(to.slice(done, size), from.slice(done, size));
      }
    }
    for (Lane& lane : lanes_) lane.finish();
  }

 private:
  struct Lane {
    Bytes pinned;
    std::unique_ptr<Stream> stream;
    Bytes landing;  // Of what is on its way from the GPU.

    void begin(const Bytes& to, const Bytes& from) {
      finish();
      const Bytes piece = pinned.slice(0, to.size());
      if (to.gpu()) {
        std::memcpy(piece.data(), from.data(), piece.size());
        stream->copy(to, piece);
      } else {
        stream->copy(piece, from);
        landing = to;
      }
    }

    void finish() {
      stream->finish();
      if (!landing.empty()) std::memcpy(landing.data(), pinned.data(), landing.size());
      landing = {};
    }
  };

  std::array<Lane, 2> lanes_;
};

// As many as threads have ever copied at once. To free pinned memory would stall the whole GPU.
class Stages {
 public:
  std::unique_ptr<Stage> take(int ordinal) {
    std::unique_lock lock(mutex_);
    if (auto idle = idle_.extract(ordinal)) return std::move(idle.mapped());
    lock.unlock();
    return std::make_unique<Stage>(gpu(ordinal));
  }

  void give_back(int ordinal, std::unique_ptr<Stage> stage) {
    const std::scoped_lock lock(mutex_);
    idle_.emplace(ordinal, std::move(stage));
  }

 private:
  std::mutex mutex_;
  std::multimap<int, std::unique_ptr<Stage>> idle_;
};

}  // namespace

void copy(const Bytes& to, const Bytes& from) {
  ROOST_ASSERT(to.size() == from.size());
  if (to.empty()) return;
  const std::optional<int> ordinal = to.gpu() ? to.gpu() : from.gpu();
  if (!ordinal) {
    std::memcpy(to.data(), from.data(), to.size());
    return;
  }
  static Stages& stages = *new Stages;  // The driver may be gone before a static's end.
  const std::size_t block = to.gpu() && from.gpu() ? to.size() : staged_block;
  parallel_for((to.size() + block - 1) / block, [&](std::size_t index) {
    const std::size_t offset = index * block;
    const std::size_t size = std::min(block, to.size() - offset);
    auto stage = stages.take(*ordinal);
    stage->copy(to.slice(offset, size), from.slice(offset, size));
    stages.give_back(*ordinal, std::move(stage));
  });
}

Bytes on_host(const Bytes& bytes) {
  if (!bytes.gpu()) return bytes;
  Bytes twin = cpu().allocate(bytes.size());
  copy(twin, bytes);
  return twin;
}

}  // namespace roost::device
