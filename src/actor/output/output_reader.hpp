#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "actor/output/line_merger.hpp"
#include "actor/runtime.hpp"

namespace roost::actor {

// Gives a controller what its procs have printed, ready to be shown. Any thread may use it.
class OutputReader {
 public:
  explicit OutputReader(Runtime& runtime);

  // Returns when take() may have something. Only one thread may wait.
  void wait();
  // With `all`, also the lines that could still be merged with later ones.
  std::vector<PrintedLine> take(bool all);
  void set_window(std::uint64_t mesh, Duration window);

 private:
  Runtime& runtime_;
  std::shared_ptr<Doorbell> doorbell_ = std::make_shared<Doorbell>();
  std::mutex mutex_;
  LineMerger merger_;
};

}  // namespace roost::actor
