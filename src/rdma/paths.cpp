#include "rdma/paths.hpp"

#include <cstdlib>
#include <string_view>

namespace roost::rdma {
namespace {

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

}  // namespace

Paths Paths::usual(std::string nic) {
  Paths paths{.same_host = variable("ROOST_SHARED_MEMORY") != "0"};
  if (nic.empty()) nic = variable("ROOST_NIC");
  if (nic == "off") {
    paths.why_no_nic = "it is turned off";
    return paths;
  }
  try {
    paths.nic = open_nic(nic);
    paths.why_no_nic.clear();
  } catch (const Error& error) {
    if (!nic.empty()) throw;
    paths.why_no_nic = error.what();
  }
  return paths;
}

}  // namespace roost::rdma
