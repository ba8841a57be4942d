#include "rdma/paths.hpp"

#include "base/environment.hpp"
#include "device/device.hpp"

namespace roost::rdma {

Paths Paths::usual(std::string nic, std::optional<int> gpu) {
  Paths paths{.same_host = variable("ROOST_SHARED_MEMORY") != "0"};
  if (nic.empty()) nic = variable("ROOST_NIC");
  if (nic == "off") {
    paths.why_no_nic = "it is turned off";
    return paths;
  }
  try {
    paths.nic = open_nic(nic, device::at(gpu).facts().bus);
    paths.why_no_nic.clear();
  } catch (const Error& error) {
    if (!nic.empty()) throw;
    paths.why_no_nic = error.what();
  }
  return paths;
}

}  // namespace roost::rdma
