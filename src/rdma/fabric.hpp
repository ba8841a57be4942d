#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace roost::rdma {

// What a cluster's network asks of those who use it. Its users have told NCCL so already, and Roost
// reads the same variables and files.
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

}  // namespace roost::rdma
