#include "rdma/same_host.hpp"

#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <utility>
#include <vector>

#include "base/random.hpp"
#include "base/text.hpp"
#include "net/shared_memory.hpp"

namespace roost::rdma {
namespace {

std::string own_pid_scope() {
  const std::string domain = net::local_domain();
  struct stat pids{};
  if (domain.empty() || ::stat("/proc/self/ns/pid", &pids) != 0) return {};
  return text("{}/{}", domain, pids.st_ino);
}

}  // namespace

ProcessInfo ProcessInfo::own() {
  static const std::uint64_t own_nonce = random_id();
  return {own_pid_scope(), ::getpid(), reinterpret_cast<std::uintptr_t>(&own_nonce), own_nonce};
}

bool ProcessInfo::is_accessible() const {
  if (pid_scope.empty() || pid_scope != own_pid_scope()) return false;
  std::uint64_t found = 0;
  try {
    copy(Direction::read, nonce_address, {nullptr, std::as_writable_bytes(std::span(&found, 1))});
  } catch (const Error&) {
    return false;
  }
  return found == nonce;
}

void ProcessInfo::copy(Direction direction, std::uint64_t address, const Bytes& local) const {
  const auto call = direction == Direction::read ? ::process_vm_readv : ::process_vm_writev;
  for (std::size_t done = 0; done < local.size();) {
    const iovec here{local.data() + done, local.size() - done};
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is the other process's.
    const iovec there{reinterpret_cast<void*>(address + done), here.iov_len};
    const ssize_t count = call(pid, &here, 1, &there, 1, 0);
    if (count < 0 && errno == ESRCH) throw Error(Fault::disconnected, "its process has ended");
    if (count <= 0) throw system_error("copy between the two processes");
    done += static_cast<std::size_t>(count);
  }
}

void ProcessInfo::copy_together(std::span<const Transfer> transfers,
                                std::uint64_t buffer_address) const {
  std::vector<iovec> here;
  std::vector<iovec> there;
  std::size_t size = 0;
  for (const Transfer& each : transfers) {
    here.push_back({each.local.data(), each.local.size()});
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    there.push_back({reinterpret_cast<void*>(buffer_address + each.offset), each.local.size()});
    size += each.local.size();
  }
  const Direction direction = transfers.front().direction;
  const auto call = direction == Direction::read ? ::process_vm_readv : ::process_vm_writev;
  if (std::cmp_equal(call(pid, here.data(), here.size(), there.data(), there.size(), 0), size))
    return;
  for (const Transfer& each : transfers) copy(direction, buffer_address + each.offset, each.local);
}

void admit_descendants_of(std::int32_t pid) {
  ::prctl(PR_SET_PTRACER, pid, 0, 0, 0);  // NOLINT(*-vararg): it fails only without Yama.
}

}  // namespace roost::rdma
