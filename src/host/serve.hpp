#pragma once

namespace roost::host {

// The life of a host agent's process. It lasts as long as the process that started it, or until it
// is shut down, and takes every process below it along when it ends. Main thread.
[[noreturn]] void serve_as_agent();

}  // namespace roost::host
