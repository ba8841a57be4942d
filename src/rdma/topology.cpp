#include "rdma/topology.hpp"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace roost::rdma {
namespace {

int socket_of(const std::filesystem::path& device) {
  int node = -1;
  std::ifstream(device / "numa_node") >> node;
  return node;
}

// From DOMAIN:BUS:SLOT.FUNCTION.
std::int64_t bus_of(const std::filesystem::path& device) {
  const std::string name = device.filename();
  const char* const end = name.data() + name.size();
  std::int64_t domain = 0;
  std::int64_t bus = 0;
  const char* colon = std::from_chars(name.data(), end, domain, 16).ptr;
  if (colon != end) std::from_chars(colon + 1, end, bus, 16);
  return (domain * 256) + bus;
}

}  // namespace

Nearness nearness(const std::string& one, const std::string& other) {
  std::error_code unknown;
  const auto first = std::filesystem::canonical(one, unknown);
  const auto second = std::filesystem::canonical(other, unknown);
  if (first.empty() || second.empty()) return {};
  const auto fork = std::ranges::mismatch(first, second).in1;
  return {std::distance(first.begin(), fork), socket_of(first) == socket_of(second),
          -std::abs(bus_of(first) - bus_of(second))};
}

}  // namespace roost::rdma
