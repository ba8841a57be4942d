#pragma once

// Faults of a GPU that end the process, so that no exception can carry their cause.

#include <string_view>

#include "base/fd.hpp"

namespace roost::device {

// Where a supervisor finds the cause afterwards. The file stays open for good.
void record_fatal_faults_in(Fd file);

// Any thread.
void record_fatal(std::string_view cause);
// For a process with a thread that is stuck in the driver. An exit would wait for that too.
[[noreturn]] void kill_process(std::string_view cause);

}  // namespace roost::device
