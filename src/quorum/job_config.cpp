#include "quorum/job_config.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace roost::quorum {

std::optional<std::string> first_difference(const std::vector<Setting>& newcomer,
                                            const std::vector<Setting>& job) {
  const auto [ours, theirs] = std::ranges::mismatch(newcomer, job);
  const bool has_ours = ours != newcomer.end();
  const bool has_theirs = theirs != job.end();
  if (!has_ours && !has_theirs) return std::nullopt;
  if (!has_ours) return text("the job has {}, which is missing here", theirs->name);
  if (!has_theirs) return text("the job has no {}", ours->name);
  if (ours->name != theirs->name) {
    return text("here is {} where the job has {}", ours->name, theirs->name);
  }
  return text("{} is {} here and {} in the job", ours->name, ours->value, theirs->value);
}

}  // namespace roost::quorum
