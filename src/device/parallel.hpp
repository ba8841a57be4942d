#pragma once

#include <cstddef>
#include <functional>

namespace roost::device {

// Calls `work` with each index below `count`, on the caller's thread and on up to seven others, and
// returns when all are done. It passes on an exception of any of them.
void parallel_for(std::size_t count, const std::function<void(std::size_t index)>& work);

}  // namespace roost::device
