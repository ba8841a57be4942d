#pragma once

#include <cstdint>
#include <optional>

#include "net/frame.hpp"

namespace roost::net {

// A queue of small frames in shared memory, from one thread of a process to one of another.
//
// Nothing wakes a reader that sleeps, so the ring is used only while its reader says that it
// *polls*. A frame becomes visible only once it is whole, so a writer may die at any point.
class Ring {
 public:
  enum class Written : std::uint8_t {
    no,  // The frame is too large, the ring is full, or the reader does not poll.
    yes,
    unnoticed,  // The reader has stopped polling meanwhile, and has to be woken.
  };

  static constexpr int max_frames = 2048;

  // The reader makes the ring, and passes the file to the writer.
  static std::pair<Ring, SharedFd> create();
  static Ring open(const Fd& file);

  Written write(std::uint32_t sequence, const Frame& frame);

  // After polling has been turned off, read once more.
  void set_polling(bool is_polling);
  bool is_empty() const;
  // Takes the oldest frame, if it has that number.
  std::optional<Frame> read(std::uint32_t sequence);

 private:
  struct Shared;

  explicit Ring(Bytes memory) : memory_(std::move(memory)) {}
  Shared& shared() const;

  Bytes memory_;
  // These count bytes from the ring's creation.
  std::uint64_t position_ = 0;  // Where this side goes on.
  std::uint64_t freed_ = 0;     // The reader's position, as the writer has last seen it.
};

}  // namespace roost::net
