#pragma once

#include <vector>

#include "recovery/deployment.hpp"

namespace roost::recovery {

// Answers questions about the room in a Deployment. It changes nothing.
class Placement {
 public:
  Placement(const Deployment& job, const Settings& settings) : job_(job), settings_(settings) {}

  // The hosts that are ready and not draining, in the order in which they came.
  std::vector<HostId> open_hosts() const;
  // The emptiest of the candidates, as many as a replica needs. None if too few have room.
  std::vector<HostId> hosts_for_replica(std::vector<HostId> candidates) const;
  std::uint32_t free_slot(const HostId& id) const;

  // Whether the other hosts have room for its replicas, and for those that are queued.
  bool could_do_without(const HostId& id) const;
  // Whether the host has GPUs for a second replica, so that one slot can be given up alone.
  bool has_other_slots(const HostId& id) const;
  // Whether there would be room for all that then have to move.
  bool could_do_without_slot_of(ReplicaId id) const;
  // Replicas share GPUs where there are too few, so several slots may stand for the same ones.
  std::uint32_t gpu_slot_of(ReplicaId id) const;
  bool is_in_bad_slot(ReplicaId id) const;
  bool is_on_draining_host(ReplicaId id) const;

 private:
  std::uint32_t gpu_slots(const Host& host) const;
  std::uint32_t replicas_in_bad_slots(const Host& host) const;
  std::uint64_t room(const Host& host) const;

  const Deployment& job_;
  const Settings& settings_;
};

}  // namespace roost::recovery
