// Loads libibverbs, and finds the port to use.

#ifdef ROOST_VERBS

#include <algorithm>
#include <charconv>
#include <optional>
#include <span>
#include <vector>

#include "base/library.hpp"
#include "base/text.hpp"
#include "rdma/fabric.hpp"
#include "rdma/verbs.hpp"

namespace roost::rdma {
namespace {

VerbsLibrary load_verbs() try {
  const Library library = Library::open("libibverbs", {".1"});
  VerbsLibrary verbs{};
  library.require(verbs.get_device_list, "ibv_get_device_list");
  library.require(verbs.free_device_list, "ibv_free_device_list");
  library.require(verbs.get_device_name, "ibv_get_device_name");
  library.require(verbs.open_device, "ibv_open_device");
  library.require(verbs.close_device, "ibv_close_device");
  library.require(verbs.query_device, "ibv_query_device");
  library.require(verbs.query_port, "ibv_query_port");
  library.require(verbs.query_gid, "_ibv_query_gid_ex");
  library.require(verbs.alloc_pd, "ibv_alloc_pd");
  library.require(verbs.dealloc_pd, "ibv_dealloc_pd");
  library.require(verbs.reg_mr_iova, "ibv_reg_mr_iova2");
  library.require(verbs.dereg_mr, "ibv_dereg_mr");
  library.require(verbs.create_comp_channel, "ibv_create_comp_channel");
  library.require(verbs.destroy_comp_channel, "ibv_destroy_comp_channel");
  library.require(verbs.create_cq, "ibv_create_cq");
  library.require(verbs.destroy_cq, "ibv_destroy_cq");
  library.require(verbs.get_cq_event, "ibv_get_cq_event");
  library.require(verbs.ack_cq_events, "ibv_ack_cq_events");
  library.require(verbs.create_qp, "ibv_create_qp");
  library.require(verbs.modify_qp, "ibv_modify_qp");
  library.require(verbs.destroy_qp, "ibv_destroy_qp");
  library.require(verbs.wc_status_str, "ibv_wc_status_str");
  library.find(verbs.reg_dmabuf_mr, "ibv_reg_dmabuf_mr");
  return verbs;
} catch (const Error& error) {
  throw Error(error.kind(), text("{}; install rdma-core 32 or later", error.what()));
}

// What it names wins over the fabric's settings.
struct PortChoice {
  FabricSettings fabric = FabricSettings::usual();
  std::string device;
  std::optional<std::uint8_t> port;
  std::optional<std::uint8_t> gid;

  explicit PortChoice(std::string_view choice) : device(choice.substr(0, choice.find(':'))) {
    std::string_view rest = choice.substr(device.size());
    for (auto* number : {&port, &gid}) {
      if (rest.empty()) return;
      const auto [end, error] = std::from_chars(rest.begin() + 1, rest.end(), number->emplace());
      if (rest.front() != ':' || error != std::errc()) break;
      rest = {end, rest.end()};
    }
    if (!rest.empty()) {
      throw Error(Fault::invalid_argument,
                  text("'{}' does not name a NIC; write DEVICE[:PORT[:GID]]", choice));
    }
  }
};

// RoCE v2 can be routed, and a link-local address cannot.
int merit_of(const ibv_gid_entry& entry) {
  if (entry.gid_type != IBV_GID_TYPE_ROCE_V2) return 0;
  const bool is_ipv4 = entry.gid.global.subnet_prefix == 0;
  const bool is_link_local = is_ipv4 ? entry.gid.raw[12] == 169 && entry.gid.raw[13] == 254
                                     : entry.gid.raw[0] == 0xfe && entry.gid.raw[1] == 0x80;
  return is_link_local ? 1 : 2 + static_cast<int>(is_ipv4);
}

bool choose_gid(VerbsPort& port, std::optional<std::uint8_t> wanted) {
  int best = -1;
  for (int index = 0; index < std::min(port.facts.gid_tbl_len, 256); ++index) {
    ibv_gid_entry entry{};
    if ((wanted && std::cmp_not_equal(*wanted, index)) ||
        VerbsLibrary::get().query_gid(port.context.get(), port.number,
                                      static_cast<std::uint32_t>(index), &entry, 0,
                                      sizeof(entry)) != 0 ||
        merit_of(entry) <= best) {
      continue;
    }
    best = merit_of(entry);
    port.gid_index = static_cast<std::uint8_t>(index);
    port.gid = entry.gid;
  }
  return best >= 0;
}

// Adds those that can be used, and says of the others why not.
void add_usable_ports(ibv_device* device, const PortChoice& wanted, std::vector<VerbsPort>& ports,
                      std::string& reasons) {
  const VerbsLibrary& verbs = VerbsLibrary::get();
  VerbsPort port{verbs.get_device_name(device), static_cast<const char*>(device->ibdev_path),
                 wanted.fabric};
  if (!wanted.device.empty() && wanted.device != port.device) {
    reasons += text("; there is {}", port.device);
    return;
  }
  if (device->transport_type != IBV_TRANSPORT_IB) {
    reasons += text("; {} is neither InfiniBand nor RoCE", port.device);
    return;
  }
  ibv_context* context = verbs.open_device(device);
  if (context == nullptr) {
    reasons += text("; {}", system_error(text("open {}", port.device)).what());
    return;
  }
  port.context = {context, verbs.close_device};
  verbs.query_device(context, &port.limits);
  for (port.number = 1; port.number <= port.limits.phys_port_cnt && port.number > 0;
       ++port.number) {
    if (wanted.port.value_or(port.number) != port.number) continue;
    if (wanted.device.empty() && !wanted.fabric.allows(port.device, port.number)) {
      reasons += text("; NCCL_IB_HCA leaves {}:{} out", port.device, port.number);
      continue;
    }
    // The header's own wrapper does the same where a provider has nothing newer.
    auto* facts = reinterpret_cast<_compat_ibv_port_attr*>(&port.facts);
    if (verbs.query_port(context, port.number, facts) != 0 || port.facts.state != IBV_PORT_ACTIVE) {
      reasons += text("; {}:{} is down", port.device, port.number);
    } else if (!choose_gid(port, wanted.gid ? wanted.gid : wanted.fabric.gid_index)) {
      reasons += text("; {}:{} has no such GID", port.device, port.number);
    } else if (wanted.fabric.partition_key_index >= port.facts.pkey_tbl_len) {
      reasons += text("; {}:{} has no partition key at the index in NCCL_IB_PKEY", port.device,
                      port.number);
    } else {
      ports.push_back(port);
    }
  }
}

}  // namespace

const VerbsLibrary& VerbsLibrary::get() {
  static const VerbsLibrary verbs = load_verbs();
  return verbs;
}

VerbsPort VerbsPort::choose(const std::string& choice, const std::string& near) {
  const PortChoice wanted(choice);
  if (wanted.fabric.is_disabled && choice.empty()) {
    throw Error(Fault::system, "NCCL_IB_DISABLE is 1; to use verbs all the same, set ROOST_NIC");
  }
  const VerbsLibrary& verbs = VerbsLibrary::get();
  int count = 0;
  const std::unique_ptr<ibv_device*, decltype(verbs.free_device_list)> devices(
      verbs.get_device_list(&count), verbs.free_device_list);
  if (!devices || count == 0) {
    throw Error(Fault::system,
                "this machine has no RDMA device; a container needs /dev/infiniband to see one");
  }
  std::vector<VerbsPort> ports;
  std::string reasons;
  for (ibv_device* device : std::span(devices.get(), static_cast<std::size_t>(count))) {
    add_usable_ports(device, wanted, ports, reasons);
  }
  if (ports.empty()) {
    throw Error(Fault::system, text("no RDMA port {}can be used{}",
                                    choice.empty() ? "" : text("'{}' ", choice), reasons));
  }
  // Beside InfiniBand, an Ethernet card is mostly for management.
  return std::ranges::max(ports, {}, [&](const VerbsPort& port) {
    return std::pair(port.facts.link_layer == IBV_LINK_LAYER_INFINIBAND,
                     near.empty()
                         ? Nearness{}
                         : nearness(port.folder + "/device", "/sys/bus/pci/devices/" + near));
  });
}

}  // namespace roost::rdma

#endif
