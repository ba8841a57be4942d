#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace roost::rdma {

// The settings that a cluster's network needs. Its users have configured NCCL with them already, so
// Roost reads the same variables and files.
struct FabricSettings {
  bool is_disabled = false;
  std::string ports;  // As NCCL_IB_HCA lists them.
  std::optional<std::uint8_t> gid_index;
  std::uint8_t traffic_class = 0;
  std::uint8_t service_level = 0;
  std::uint16_t partition_key_index = 0;
  std::uint8_t timeout = 17;  // Each try takes 4.096 µs times 2 to this power: 0.54 s.
  std::uint8_t retries = 7;
  bool relaxed_ordering = true;

  // Throws a Fault::invalid_argument that names a setting which is out of range.
  static FabricSettings usual();

  bool allows(std::string_view device, unsigned port) const;
};

// How close one PCI device is to another. A greater value is closer.
struct Nearness {
  std::int64_t shared_bridges = 0;
  bool same_socket = false;
  std::int64_t bus_order = 0;  // Behind one switch, a GPU and its own card are numbered in turn.
  auto operator<=>(const Nearness&) const = default;
};

// Each argument is a device's folder in sysfs, or a link to it. An unknown device is furthest.
Nearness nearness(const std::string& one, const std::string& other);

}  // namespace roost::rdma
