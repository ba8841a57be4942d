#pragma once

// What the files that use libibverbs share. They are empty in a build without its headers.

#include <infiniband/verbs.h>

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "rdma/fabric.hpp"
#include "rdma/nic.hpp"

namespace roost::rdma {

// The library's functions, with the types that its header gives them. Those for queues are inline
// there, and need no entry.
struct VerbsLibrary {
  // Throws if it is not installed.
  static const VerbsLibrary& get();

  decltype(&ibv_get_device_list) get_device_list;
  decltype(&ibv_free_device_list) free_device_list;
  decltype(&ibv_get_device_name) get_device_name;
  decltype(&ibv_open_device) open_device;
  decltype(&ibv_close_device) close_device;
  decltype(&ibv_query_device) query_device;
  decltype(&ibv_query_port) query_port;
  decltype(&_ibv_query_gid_ex) query_gid;
  decltype(&ibv_alloc_pd) alloc_pd;
  decltype(&ibv_dealloc_pd) dealloc_pd;
  decltype(&ibv_reg_mr_iova2) reg_mr_iova;
  // Null before rdma-core 34, whose header lacks it too.
  ibv_mr* (*reg_dmabuf_mr)(ibv_pd*, std::uint64_t, std::size_t, std::uint64_t, int, int);
  decltype(&ibv_dereg_mr) dereg_mr;
  decltype(&ibv_create_comp_channel) create_comp_channel;
  decltype(&ibv_destroy_comp_channel) destroy_comp_channel;
  decltype(&ibv_create_cq) create_cq;
  decltype(&ibv_destroy_cq) destroy_cq;
  decltype(&ibv_get_cq_event) get_cq_event;
  decltype(&ibv_ack_cq_events) ack_cq_events;
  decltype(&ibv_create_qp) create_qp;
  decltype(&ibv_modify_qp) modify_qp;
  decltype(&ibv_destroy_qp) destroy_qp;
  decltype(&ibv_wc_status_str) wc_status_str;
};

template <typename T>
using Owned = std::unique_ptr<T, int (*)(T*)>;

// Throws from errno if it is null.
template <typename T>
Owned<T> owned(T* made, int (*destroy)(T*), std::string_view action) {
  if (made == nullptr) throw system_error(action);
  return {made, destroy};
}

struct VerbsPort {
  std::string device;
  std::string folder;  // In sysfs.
  FabricSettings fabric;
  std::shared_ptr<ibv_context> context;
  ibv_device_attr limits{};
  std::uint8_t number = 0;
  ibv_port_attr facts{.max_mtu = IBV_MTU_256, .active_mtu = IBV_MTU_256};
  std::uint8_t gid_index = 0;
  ibv_gid gid{};

  // As open_nic().
  static VerbsPort choose(const std::string& choice, const std::string& near);
};

class VerbsNic final : public Nic, public std::enable_shared_from_this<VerbsNic> {
 public:
  explicit VerbsNic(VerbsPort port);

  std::string name() const override;
  std::shared_ptr<const Registration> expose(const Bytes& memory, bool writable) override;
  std::unique_ptr<QueuePair> make_queue_pair() override;

  const VerbsPort& port() const { return port_; }
  ibv_pd* domain() const { return domain_.get(); }
  // That of an exposed buffer around the memory, or else a new one. No other is kept, since its
  // pages could be freed, and others come to lie at their address.
  std::shared_ptr<const Registration> cover(const Bytes& memory, bool writable);

 private:
  std::shared_ptr<const Registration> enrol(const Bytes& memory, bool writable, bool for_others);

  VerbsPort port_;
  Owned<ibv_pd> domain_;
  std::mutex mutex_;
  std::map<const std::byte*, std::weak_ptr<const Registration>> exposed_;  // By first byte.
};

}  // namespace roost::rdma
