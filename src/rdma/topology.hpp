#pragma once

#include <compare>
#include <cstdint>
#include <string>

namespace roost::rdma {

// How well placed one PCI device is for another. The greater is the nearer.
struct Nearness {
  std::int64_t shared_bridges = 0;
  bool same_socket = false;
  std::int64_t bus_order = 0;  // Behind one switch, a GPU and its own card are numbered in turn.
  auto operator<=>(const Nearness&) const = default;
};

// Each is a device's folder in sysfs, or a link to that. What is unknown is the furthest.
Nearness nearness(const std::string& one, const std::string& other);

}  // namespace roost::rdma
