#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "rdma/nic.hpp"

namespace roost::rdma {

// The fastest comes first.
enum class Path : std::uint8_t { same_host, verbs, tcp };

// The paths that this process may use. A transfer takes the fastest one that works at both ends.
struct Paths {
  bool same_host = true;
  std::shared_ptr<Nic> nic;
  std::string why_no_nic = "it was not asked for";
  bool tcp = true;

  // `nic` is as for open_nic(), or "off". If it is empty, ROOST_NIC is used. A NIC that is named
  // must exist; otherwise the one nearest to `gpu` is taken, if there is any.
  // ROOST_SHARED_MEMORY=0 turns `same_host` off.
  static Paths usual(std::string nic = {}, std::optional<int> gpu = {});
};

}  // namespace roost::rdma
