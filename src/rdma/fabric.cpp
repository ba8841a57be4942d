#include "rdma/fabric.hpp"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "base/environment.hpp"
#include "base/error.hpp"
#include "base/text.hpp"

namespace roost::rdma {
namespace {

// In NCCL's order: the environment, the user's file, and the machine's.
class NcclVariables {
 public:
  NcclVariables() {
    const std::string_view named = variable("NCCL_CONF_FILE");
    if (!named.empty()) read(std::string(named));
    for (const char* name : {"nccl.conf", "rccl.conf"}) {
      if (named.empty()) read(text("{}/.{}", variable("HOME"), name));
      read(text("/etc/{}", name));
    }
  }

  std::string operator[](const char* name) const {
    if (const std::string_view given = variable(name); !given.empty()) return std::string(given);
    const auto found = in_files_.find(name);
    return found == in_files_.end() ? "" : found->second;
  }

  // Null if it is not set, or is -1, with which NCCL means its default.
  template <typename T>
  std::optional<T> number(const char* name, long most) const {
    const std::string given = (*this)[name];
    if (given.empty()) return std::nullopt;
    char* end = nullptr;
    const long value = std::strtol(given.c_str(), &end, 0);  // As NCCL, which takes 0x60 too.
    if (end == given.c_str() || value < -1 || value > most) {
      throw Error(Fault::invalid_argument,
                  text("{} is '{}'; give a number from 0 to {}", name, given, most));
    }
    return value < 0 ? std::nullopt : std::optional(static_cast<T>(value));
  }

 private:
  void read(const std::string& path) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      line.erase(line.find_last_not_of(" \t\r") + 1);
      if (const std::size_t sign = line.find('='); sign != std::string::npos) {
        in_files_.try_emplace(line.substr(0, sign), line.substr(sign + 1));
      }
    }
  }

  std::map<std::string, std::string> in_files_;
};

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

FabricSettings FabricSettings::usual() {
  const NcclVariables given;
  FabricSettings settings{.ports = given["NCCL_IB_HCA"],
                          .gid_index = given.number<std::uint8_t>("NCCL_IB_GID_INDEX", 255)};
  const auto take = [&]<typename T>(T& setting, const char* name, long most) {
    setting = given.number<T>(name, most).value_or(setting);
  };
  take(settings.is_disabled, "NCCL_IB_DISABLE", 1);
  take(settings.traffic_class, "NCCL_IB_TC", 255);
  take(settings.service_level, "NCCL_IB_SL", 15);
  take(settings.partition_key_index, "NCCL_IB_PKEY", 65535);
  take(settings.timeout, "NCCL_IB_TIMEOUT", 255);
  take(settings.retries, "NCCL_IB_RETRY_CNT", 255);
  take(settings.relaxed_ordering, "NCCL_IB_PCI_RELAXED_ORDERING", 2);
  // Cluster guides often give NCCL larger values than these fields can hold.
  settings.timeout = std::min<std::uint8_t>(settings.timeout, 31);
  settings.retries = std::min<std::uint8_t>(settings.retries, 7);
  return settings;
}

// A list of NAME[:PORT]. Names are prefixes, unless it begins with "=". Before that, "^" turns it
// into a list of those to leave out.
bool FabricSettings::allows(std::string_view device, unsigned port) const {
  std::istringstream list(ports);
  const auto take = [&](char sign) { return list.peek() == sign && list.get() == sign; };
  const bool excludes = take('^');
  const bool is_exact = take('=');
  for (std::string item; std::getline(list, item, ',');) {
    std::istringstream fields(item);
    std::string name;
    std::getline(fields, name, ':');
    unsigned wanted = 0;
    const bool is_named = is_exact ? device == name : device.starts_with(name);
    if (!name.empty() && is_named && (!(fields >> wanted) || wanted == port)) return !excludes;
  }
  return excludes || ports.empty();
}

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
