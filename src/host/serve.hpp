#pragma once

namespace roost::host {

// The main function of a host agent's process, for its main thread. The agent lasts as long as the
// process that started it, or until it is shut down, and kills all its descendants when it ends.
[[noreturn]] void serve_as_agent();

}  // namespace roost::host
