// Stands in front of the real libibverbs, and gives it what Soft-RoCE lacks: it registers the
// dma-bufs of the GPU double.

#include <infiniband/verbs.h>
#include <sys/mman.h>
#include <unistd.h>

// NOLINTNEXTLINE(*-inconsistent-declaration-parameter-name)
ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* domain, uint64_t offset, size_t size, uint64_t address, int file,
                          int access) {
  // It stays mapped, since the end of the registration does not pass through here.
  void* start = ::mmap(nullptr, offset + size, PROT_READ | PROT_WRITE, MAP_SHARED, file,
                       ::lseek(file, 0, SEEK_CUR));
  return ibv_reg_mr_iova2(domain, static_cast<char*>(start) + offset, size, address,
                          static_cast<unsigned>(access));
}
