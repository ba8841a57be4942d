#include "recovery/placement.hpp"

namespace roost::recovery {

std::vector<HostId> Placement::open_hosts() const {
  std::vector<HostId> open;
  for (const auto& [id, host] : job_.hosts) {
    if (host.ready && !host.drain) open.push_back(id);
  }
  std::ranges::sort(open, {}, [&](const HostId& id) { return job_.hosts.at(id).supervisor; });
  return open;
}

std::vector<HostId> Placement::hosts_for_replica(std::vector<HostId> candidates) const {
  std::erase_if(candidates, [&](const HostId& id) { return room(job_.hosts.at(id)) == 0; });
  std::vector<HostId> chosen;
  if (candidates.size() < settings_.hosts_per_replica) return chosen;
  while (chosen.size() < settings_.hosts_per_replica) {
    const auto emptiest = std::ranges::min_element(
        candidates, {}, [&](const HostId& id) { return job_.hosts.at(id).replicas.size(); });
    chosen.push_back(*emptiest);
    candidates.erase(emptiest);
  }
  return chosen;
}

std::uint32_t Placement::free_slot(const HostId& id) const {
  const Host& host = job_.hosts.at(id);
  std::set<std::uint32_t> taken;
  for (const ReplicaId replica : host.replicas) taken.insert(job_.replicas.at(replica).slot);
  const auto is_bad = [&](std::uint32_t slot) {
    return !host.bad_slots.empty() && host.bad_slots.contains(slot % gpu_slots(host));
  };
  std::uint32_t slot = 0;
  while (taken.contains(slot) || is_bad(slot)) ++slot;
  return slot;
}

bool Placement::could_do_without(const HostId& id) const {
  std::uint64_t elsewhere = 0;
  for (const auto& [other, host] : job_.hosts) elsewhere += other == id ? 0 : room(host);
  return elsewhere >=
         job_.hosts.at(id).replicas.size() + (job_.queue.size() * settings_.hosts_per_replica);
}

bool Placement::has_other_slots(const HostId& id) const {
  const Host& host = job_.hosts.at(id);
  return settings_.hosts_per_replica == 1 && gpu_slots(host) > host.bad_slots.size() + 1;
}

bool Placement::could_do_without_slot_of(ReplicaId id) const {
  const HostId& home = job_.replicas.at(id).hosts.at(0);
  Host reduced = job_.hosts.at(home);
  reduced.bad_slots.insert(gpu_slot_of(id));
  std::uint64_t total_room = 0;
  std::uint64_t movers = job_.queue.size();
  for (const auto& [other, as_it_is] : job_.hosts) {
    const Host& host = other == home ? reduced : as_it_is;
    total_room += room(host);
    movers += replicas_in_bad_slots(host);
  }
  return total_room >= movers;
}

std::uint32_t Placement::gpu_slot_of(ReplicaId id) const {
  const Replica& replica = job_.replicas.at(id);
  return replica.slot % gpu_slots(job_.hosts.at(replica.hosts.at(0)));
}

bool Placement::is_in_bad_slot(ReplicaId id) const {
  return job_.hosts.at(job_.replicas.at(id).hosts.at(0)).bad_slots.contains(gpu_slot_of(id));
}

bool Placement::is_on_draining_host(ReplicaId id) const {
  return std::ranges::any_of(job_.replicas.at(id).hosts, [&](const HostId& host) {
    return job_.hosts.at(host).drain.has_value();
  });
}

std::uint32_t Placement::gpu_slots(const Host& host) const {
  return std::max(host.ready.value().gpus / settings_.ranks_per_host, 1U);
}

std::uint32_t Placement::replicas_in_bad_slots(const Host& host) const {
  return static_cast<std::uint32_t>(std::ranges::count_if(
      host.replicas, [&](ReplicaId id) { return host.bad_slots.contains(gpu_slot_of(id)); }));
}

std::uint64_t Placement::room(const Host& host) const {
  if (!host.ready || host.drain) return 0;
  std::uint64_t capacity = settings_.replicas_per_host;
  std::uint64_t staying = host.replicas.size();
  // Replicas share GPUs where there are too few, but not once some have gone bad.
  if (!host.bad_slots.empty()) {
    capacity = std::min<std::uint64_t>(capacity, gpu_slots(host) - host.bad_slots.size());
    staying -= replicas_in_bad_slots(host);
  }
  return capacity - std::min(capacity, staying);
}

}  // namespace roost::recovery
