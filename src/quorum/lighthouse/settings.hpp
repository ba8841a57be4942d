#pragma once

#include <algorithm>
#include <cstdint>

#include "base/clock.hpp"

namespace roost::quorum {

struct LighthouseSettings {
  // With fewer voters than this, training pauses.
  std::uint32_t min_replicas = 1;
  // The job begins with this many replicas, or with those that came within `start_timeout` of the
  // first one.
  std::uint32_t start_replicas = 1;
  Duration start_timeout = std::chrono::minutes(1);
  // A member that sends nothing for this long is removed.
  Duration silence_timeout = std::chrono::seconds(5);
  // Once one voter has computed its shares, the others have this long to compute theirs.
  Duration hang_timeout = std::chrono::minutes(5);
  // If the last holders of the state fall silent, they have this long to come back. After that the
  // state counts as lost.
  Duration holder_timeout = std::chrono::minutes(5);
  // If most voters fall silent together, it may be the lighthouse that is cut off. It then waits
  // this much longer, so that a successor can take over before those voters lose their state.
  Duration isolation_timeout{};
  // The job ends after this long with too few replicas, or with none that could bootstrap it.
  Duration stall_timeout = std::chrono::minutes(10);

  Duration heartbeat() const {
    using std::chrono::milliseconds;
    return std::clamp<Duration>(silence_timeout / 10, milliseconds(10), milliseconds(250));
  }
};

}  // namespace roost::quorum
