#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace roost::quorum {

constexpr std::uint32_t max_shares = 1U << 16;

// A value that affects the trained weights, and so must be the same on all members.
struct Setting {
  std::string name;
  std::string value;
  bool operator==(const Setting&) const = default;
};

// What all members of a job have in common. A replica that differs in it may not join.
struct JobConfig {
  std::uint32_t shares = 0;
  bool elastic = false;  // A lost voter's shares are left out, instead of going to the others.
  bool replays = true;   // A learner can catch up by replaying. Otherwise the voters wait for it.
  bool striped = true;   // All voters have the same state, so each can donate one stripe of it.
  std::vector<Setting> settings;
};

// Describes the first way in which a newcomer's settings differ from the job's, if they do.
std::optional<std::string> first_difference(const std::vector<Setting>& newcomer,
                                            const std::vector<Setting>& job);

}  // namespace roost::quorum
