#include "collective/protocol/topology.hpp"

#include <map>

namespace roost::collective {

Topology::Topology(const std::vector<std::string>& hosts) {
  std::map<std::string, std::size_t> newest_groups;
  for (const std::string& host : hosts) {
    const auto [entry, is_new] = newest_groups.try_emplace(host);
    if (is_new || host.empty() || groups_[entry->second].size() == max_group_size) {
      entry->second = groups_.size();
      groups_.emplace_back();
    }
    Group& group = groups_[entry->second];
    group.push_back(ranks());
    places_.push_back({entry->second, group.size() - 1});
  }
}

}  // namespace roost::collective
