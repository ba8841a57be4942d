#pragma once

#include <pthread.h>

#include <cstdint>
#include <stop_token>

#include "base/fd.hpp"

namespace roost::host {

// Lets an agent notice a proc's death early. These are robust mutexes in shared memory, and each
// proc holds one for as long as it lives.
//
// The kernel releases a dead holder's mutex before it frees the process's memory. A wait status or
// a closed socket comes only afterwards, which for a large process is hundreds of milliseconds
// later.
class LivenessLocks {
 public:
  static constexpr std::uint32_t count = 4096;

  // Returns false on a kernel without robust futexes, such as gVisor's. Deaths are then noticed
  // later.
  static bool work();

  // These are for the agent.
  LivenessLocks();
  void reset(std::uint32_t index);
  // Blocks until the holder dies, and says whether it did.
  bool wait_for_death(std::uint32_t index, const std::stop_token& stop);
  const Fd& memory() const { return memory_; }

  // A proc calls this on a thread that lives as long as the process.
  static void hold_for_life(const Fd& memory, std::uint32_t index);

 private:
  Fd memory_;
  pthread_mutex_t* mutexes_;  // Mapped until the process ends.
};

}  // namespace roost::host
