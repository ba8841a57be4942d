// Stands in front of the real libibverbs, and gives it what Soft-RoCE lacks: it registers the
// dma-bufs of the GPU double. It also notes what a fabric would care about.

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>
#include <unistd.h>

#include "verbs.hpp"

namespace {

FabricUse seen;

template <typename Function>
Function* real(Function* /*own*/, const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

}  // namespace

FabricUse double_fabric_use() { return seen; }

// NOLINTBEGIN(*-inconsistent-declaration-parameter-name)
int ibv_modify_qp(ibv_qp* queues, ibv_qp_attr* attributes, int mask) {
  if ((mask & IBV_QP_PKEY_INDEX) != 0) seen.partition_key_index = attributes->pkey_index;
  if ((mask & IBV_QP_TIMEOUT) != 0) seen.timeout = attributes->timeout;
  if ((mask & IBV_QP_AV) != 0) {
    seen.service_level = attributes->ah_attr.sl;
    seen.traffic_class = attributes->ah_attr.grh.traffic_class;
  }
  return real(&ibv_modify_qp, "ibv_modify_qp")(queues, attributes, mask);
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* start, size_t size, uint64_t address,
                         unsigned access) {
  seen.relaxed_ordering = (access & IBV_ACCESS_RELAXED_ORDERING) != 0;
  return real(&ibv_reg_mr_iova2, "ibv_reg_mr_iova2")(domain, start, size, address, access);
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* domain, uint64_t offset, size_t size, uint64_t address, int file,
                          int access) {
  // It stays mapped, since the end of the registration does not pass through here.
  void* start = ::mmap(nullptr, offset + size, PROT_READ | PROT_WRITE, MAP_SHARED, file,
                       ::lseek(file, 0, SEEK_CUR));
  return ibv_reg_mr_iova2(domain, static_cast<char*>(start) + offset, size, address,
                          static_cast<unsigned>(access));
}
// NOLINTEND(*-inconsistent-declaration-parameter-name)
