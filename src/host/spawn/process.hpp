#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "actor/packets.hpp"
#include "base/clock.hpp"

namespace roost::host {

// Starts a child that leads a process group, out of reach of a terminal's Ctrl-C. It has no
// standard input, and gets `descriptors` as 3, 4, and so on.
pid_t start_process(const actor::TemplateSpec& spec, const std::vector<int>& descriptors);

// Returns the array of pointers that exec takes. They point into `strings`.
std::vector<char*> null_terminated(const std::vector<std::string>& strings);

// Returns a phrase such as "was killed by SIGKILL" or "exited with status 1".
std::string describe_exit(int wait_status);

// Returns the wait status of a process that has begun to die but cannot be reaped yet. Returns null
// if the kernel does not tell, which looks the same as an exit with status 0.
std::optional<int> early_exit_status(pid_t pid);

// Kills a child and its process group. The child must not have been reaped yet, or its id could
// have passed to another process.
void kill_group(pid_t child);

// For a subreaper: kills and reaps its children, and those that it inherits as they die.
void kill_all_descendants(Duration timeout);

std::size_t count_own_threads();

// Keeps all of this process's threads on these CPUs.
void bind_to_cpus(const std::vector<unsigned>& cpus);
// Has the calling thread, and those that it starts, take memory from these NUMA nodes.
void bind_to_memory(const std::vector<unsigned>& nodes);

}  // namespace roost::host
