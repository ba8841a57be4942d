#include "rdma/nic.hpp"

#ifdef ROOST_VERBS

#include <unistd.h>

#include <utility>

#include "base/random.hpp"
#include "base/text.hpp"
#include "device/device.hpp"
#include "rdma/verbs.hpp"

namespace roost::rdma {
namespace {

// A card uses a key again after a while. With a fresh address too, an old handle reaches nothing.
std::uint64_t fresh_address_for(const Bytes& memory) {
  constexpr std::uint64_t within_huge_page = (std::uint64_t{1} << 30U) - 1;
  return ((random_id() >> 2U) & ~within_huge_page) |
         (reinterpret_cast<std::uintptr_t>(memory.data()) & within_huge_page);
}

}  // namespace

VerbsNic::VerbsNic(VerbsPort port)
    : port_(std::move(port)),
      domain_(owned(VerbsLibrary::get().alloc_pd(port_.context.get()),
                    VerbsLibrary::get().dealloc_pd, text("use {}", port_.device))) {}

std::string VerbsNic::name() const {
  return text("{}:{}:{}", port_.device, port_.number, port_.gid_index);
}

std::shared_ptr<const Registration> VerbsNic::enrol(const Bytes& memory, bool writable,
                                                    bool for_others) {
  int access = writable ? IBV_ACCESS_LOCAL_WRITE : 0;
  if (for_others) access |= IBV_ACCESS_REMOTE_READ | (writable ? IBV_ACCESS_REMOTE_WRITE : 0);
  // Nothing here reads memory before its transfer has completed. A card without it ignores it.
  if (port_.fabric.relaxed_ordering) access |= IBV_ACCESS_RELAXED_ORDERING;
  const std::uint64_t address = fresh_address_for(memory);
  const VerbsLibrary& verbs = VerbsLibrary::get();
  ibv_mr* region = nullptr;
  if (const auto exported = device::at(memory.gpu()).dma_buf(memory);
      exported && verbs.reg_dmabuf_mr != nullptr) {
    region = verbs.reg_dmabuf_mr(domain(), exported->offset, memory.size(), address,
                                 exported->file.get(), access);
  }
  // With a peer-memory module, this takes a GPU's addresses too.
  if (region == nullptr) {
    region = verbs.reg_mr_iova(domain(), memory.data(), memory.size(), address,
                               static_cast<unsigned>(access));
  }
  if (region == nullptr) {
    throw Error(
        Fault::limit,
        text("{}; {}",
             system_error(text("register {} bytes with {}", memory.size(), name())).what(),
             memory.gpu()
                 ? "a GPU's memory needs dma-buf, or a peer-memory module such as nvidia-peermem"
                 : "raise `ulimit -l`"));
  }
  const auto end = [self = shared_from_this(), region](const Registration* registration) {
    VerbsLibrary::get().dereg_mr(region);
    const std::unique_ptr<const Registration> freed(registration);
    const std::scoped_lock lock(self->mutex_);
    const auto entry = self->exposed_.find(registration->memory.data());
    if (entry != self->exposed_.end() && entry->second.expired()) self->exposed_.erase(entry);
  };
  return {new Registration{{address, region->rkey}, region->lkey, memory, writable}, end};
}

std::shared_ptr<const Registration> VerbsNic::expose(const Bytes& memory, bool writable) {
  auto registration = enrol(memory, writable, true);
  const std::scoped_lock lock(mutex_);
  exposed_[memory.data()] = registration;
  return registration;
}

std::shared_ptr<const Registration> VerbsNic::cover(const Bytes& memory, bool writable) {
  std::shared_ptr<const Registration> around;
  if (const std::scoped_lock lock(mutex_);
      exposed_.upper_bound(memory.data()) != exposed_.begin()) {
    around = std::prev(exposed_.upper_bound(memory.data()))->second.lock();
  }
  const bool fits = around && (around->writable || !writable) &&
                    memory.data() + memory.size() <= around->memory.data() + around->memory.size();
  return fits ? around : enrol(memory, writable, false);
}

std::shared_ptr<Nic> open_nic(const std::string& choice, const std::string& near) {
  static std::mutex mutex;
  // Never freed: threads may use them while the process exits, and a fork must not close them.
  static auto& opened = *new std::map<std::pair<pid_t, std::string>, std::shared_ptr<Nic>>;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Nic>& nic = opened[{::getpid(), text("{} {}", choice, near)}];
  if (nic) return nic;
  const auto fresh = std::make_shared<VerbsNic>(VerbsPort::choose(choice, near));
  fresh->make_queue_pair();  // Some cards, such as EFA, have no reliable connections.
  nic = fresh;
  return nic;
}

}  // namespace roost::rdma

#else

namespace roost::rdma {

std::shared_ptr<Nic> open_nic(const std::string& /*choice*/, const std::string& /*near*/) {
  throw Error(Fault::system,
              "this Roost was built without libibverbs' headers; install them (libibverbs-dev, or "
              "rdma-core-devel), and then Roost again");
}

}  // namespace roost::rdma

#endif
