#pragma once

#include <cstddef>
#include <functional>

namespace roost::device {

// Calls `work` with each index below `count`, on up to eight threads, and returns when all are
// done. It passes on an exception of any of them. A nested call starts no further threads.
void parallel_for(std::size_t count, const std::function<void(std::size_t index)>& work);

}  // namespace roost::device
