#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace roost::collective {

// Divides the ranks of an all-reduce into *groups*, each of which lies within one host. All that
// passes between a group and a rank outside it goes through one member, that rank's *relay*.
class Topology {
 public:
  // It bounds a rank's links within its host.
  static constexpr std::uint32_t max_group_size = 16;

  // Takes each rank's host. One with an empty name is alone there.
  explicit Topology(const std::vector<std::string>& hosts = {});

  std::uint32_t ranks() const { return static_cast<std::uint32_t>(places_.size()); }
  using Group = std::vector<std::uint32_t>;
  const std::vector<Group>& groups() const { return groups_; }
  const Group& group_of(std::uint32_t rank) const { return groups_[places_[rank].group]; }
  bool are_mates(std::uint32_t one, std::uint32_t other) const {
    return places_[one].group == places_[other].group;
  }
  // For a rank of that group, this is the rank itself.
  std::uint32_t relay(const Group& group, std::uint32_t rank) const {
    return group[places_[rank].index % group.size()];
  }
  // Tells whether they are in two groups, and either is the other's relay.
  bool are_partners(std::uint32_t one, std::uint32_t other) const {
    return !are_mates(one, other) &&
           (relay(group_of(one), other) == one || relay(group_of(other), one) == other);
  }

 private:
  struct Place {
    std::size_t group = 0;
    std::size_t index = 0;
  };

  std::vector<Group> groups_;
  std::vector<Place> places_;
};

}  // namespace roost::collective
