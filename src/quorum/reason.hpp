#pragma once

#include <cstdint>
#include <string>

namespace roost::quorum {

// Why a member is out of the job, or why the job has ended. The names appear in the event log and
// the numbers in stored views, so neither may change.
enum class Reason : std::uint8_t {
  died,
  left,
  disconnected,
  silent,
  hung,
  cut_off,     // Its links to other members keep failing.
  diverged,    // Its weights differ from the majority's.
  evicted,     // It was removed for one of the reasons above, and which one is no longer known.
  mismatch,    // Its settings differ from the job's.
  lost_track,  // Its state transfer ended at a point from which it cannot begin another.
  no_lighthouse,
  no_majority,
  state_lost,
  too_few_replicas,
  job_over,
};
constexpr Reason last_value(Reason /*unused*/) { return Reason::job_over; }

// Says what happened and, where there is one, the remedy.
std::string describe(Reason reason);

}  // namespace roost::quorum
