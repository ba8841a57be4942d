#pragma once

// Members and the lighthouse exchange their whole state, at each change and as a heartbeat. So a
// message that is lost, repeated or late needs no handling beyond "the newest one counts".

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "quorum/view.hpp"
#include "rdma/handle.hpp"

namespace roost::quorum {

struct Profile {
  net::Address address;
  std::uint32_t shares = 0;
  std::vector<Setting> settings;
};

// From a member.
struct Report {
  MemberId member;
  // The newest lighthouse that it knows of. It obeys no older one, and that is the fence.
  std::uint64_t term = 0;
  std::uint64_t sequence = 0;
  std::uint64_t epoch = 0;         // 0 until it has a seat.
  std::optional<Profile> profile;  // Until it has a seat.

  std::optional<Mark> state;
  bool ready = false;  // It has computed its shares of the next step.
  // Its vote: it holds the sum for the next step, and keeps it until the lighthouse decides.
  bool holds_result = false;
  std::optional<rdma::Handle> snapshot;  // Of `state`.
  std::vector<MemberId> unreachable;     // Those that it could not exchange data with.
  std::string link_error;                // Why not, for the first of them.
  bool leaving = false;
};

struct Donor {
  MemberId member;
  rdma::Handle snapshot;
};

struct Orders {
  std::uint64_t epoch = 0;
  Mark committed;
  std::shared_ptr<const View> view;  // Left out for a member that has it.
  std::optional<Donor> donor;
};

struct Dismissal {
  Reason reason = Reason::evicted;
  std::string detail;
};

// From the lighthouse. With neither orders nor a dismissal, it only fences and shows life.
struct Directive {
  std::uint64_t term = 0;
  std::uint64_t sequence = 0;
  std::uint32_t heartbeat_ms = 0;
  std::optional<Orders> orders;
  std::optional<Dismissal> dismissal;
};

}  // namespace roost::quorum
