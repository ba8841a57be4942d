#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "rdma/nic.hpp"

namespace roost::rdma {

// The best first.
enum class Path : std::uint8_t { same_host, verbs, tcp };

// Those that this process may use. A transfer takes the best that both ends have, and that works.
struct Paths {
  bool same_host = true;
  std::shared_ptr<Nic> nic;
  std::string why_no_nic = "it was not asked for";
  bool tcp = true;

  // `nic` is as for open_nic(), or "off". If it is empty, ROOST_NIC says. Only one that is named
  // must be there, and otherwise it is the nearest to `gpu`. ROOST_SHARED_MEMORY=0 turns
  // `same_host` off.
  static Paths usual(std::string nic = {}, std::optional<int> gpu = {});
};

}  // namespace roost::rdma
