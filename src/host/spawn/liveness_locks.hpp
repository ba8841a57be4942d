#pragma once

#include <pthread.h>

#include <cstdint>
#include <stop_token>

#include "base/fd.hpp"

namespace roost::host {

// Robust mutexes in memory that an agent shares with its procs. Each proc holds one for life.
//
// The kernel releases a dead holder's mutex before it frees the process's memory, whereas a wait
// status or a closed socket comes after: hundreds of milliseconds later for a large process.
class LivenessLocks {
 public:
  static constexpr std::uint32_t count = 4096;

  // False on a kernel without robust futexes, such as gVisor's. Then deaths show only later.
  static bool work();

  // For the agent.
  LivenessLocks();
  void reset(std::uint32_t index);
  // Blocks until the holder dies, and says whether it did.
  bool wait_for_death(std::uint32_t index, const std::stop_token& stop);
  const Fd& memory() const { return memory_; }

  // For a proc, on a thread that lives as long as the process.
  static void hold_for_life(const Fd& memory, std::uint32_t index);

 private:
  Fd memory_;
  pthread_mutex_t* mutexes_;  // Mapped until the process ends.
};

}  // namespace roost::host
