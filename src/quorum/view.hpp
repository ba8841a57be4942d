#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "net/socket.hpp"
#include "quorum/plan.hpp"

namespace roost::quorum {

constexpr std::uint32_t max_shares = 1U << 16;

struct MemberId {
  std::uint32_t replica = 0;
  std::uint64_t incarnation = 0;  // Rises at each restart, so a newer one proves the older gone.
  auto operator<=>(const MemberId&) const = default;
};

// Names a state of training by its step and by the commits that led to it.
struct Mark {
  std::uint64_t step = 0;
  std::uint64_t history = 0;

  static Mark genesis(std::uint64_t epoch);
  // The state after the next step, as it was attempted in `epoch`.
  Mark next(std::uint64_t epoch) const;
  bool operator==(const Mark&) const = default;
};

// Something that decides the bits, and must be the same on all members.
struct Setting {
  std::string name;
  std::string value;
  bool operator==(const Setting&) const = default;
};

// Why a member is out, or why the job is.
enum class Reason : std::uint8_t {
  died,
  left,
  disconnected,
  silent,
  hung,
  cut_off,   // Its links to other members keep failing.
  evicted,   // For one of the above, no longer known.
  mismatch,  // Its settings are not the job's.
  no_lighthouse,
  state_lost,
  too_few_replicas,
  job_over,
};
constexpr Reason last_value(Reason /*unused*/) { return Reason::job_over; }

// Says what happened and, where there is one, the remedy.
std::string describe(Reason reason);

struct Removal {
  MemberId member;
  Reason reason = Reason::evicted;
  std::string detail;
};

struct Seat {
  MemberId member;
  net::Address address;     // For all-reduces.
  std::uint64_t since = 0;  // The epoch from which it has been a member without a break.
  ShareList first_shares;   // For the step after the base, which an earlier view may have begun.
};

// A membership. It is stored before any member sees it. Commits are not stored: each needs the vote
// of every seat, so any one member can tell a successor how far the view got.
struct View {
  std::uint64_t epoch = 0;  // 0 before the job has begun.
  Mark base;                // The newest state when the view began.
  std::vector<Seat> seats;  // In the order of their replicas.
  std::uint32_t shares = 0;
  std::vector<Setting> settings;

  std::optional<std::uint32_t> founder;  // At step 0: the replica whose own state is the base.
  bool needs_snapshot = false;           // Some seat may lack the base.
  bool paused = false;                   // There are too few seats to train.
  bool finished = false;                 // A member left of its own accord, holding the base.
  std::vector<Removal> removed;          // Since the view before.
  // Stored like any decision, so that a lighthouse that was replaced cannot end the job.
  std::optional<Reason> ending;

  std::optional<std::size_t> index_of(const MemberId& member) const;
  ShareList shares_of(std::size_t index, std::uint64_t step) const;
};

// What the view store holds.
struct Record {
  std::uint64_t term = 0;  // Rises with each lighthouse.
  net::Address lighthouse;
  View view;
};

}  // namespace roost::quorum
