#include "net/shared_memory.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <fstream>
#include <utility>

#include "base/text.hpp"
#include "net/frame.hpp"

namespace roost::net {
namespace {

constexpr std::size_t max_kept = 8;
constexpr Duration keep_for = std::chrono::seconds(1);
// A process may have about 65,000 mappings, and receivers can hold on to any number of bodies.
constexpr std::size_t max_mappings = 16'384;

std::atomic<std::size_t> mappings = 0;

Fd create_file() {
  return Fd::checked(::memfd_create("roost-message", MFD_CLOEXEC), "create shared memory");
}

// Returns an empty descriptor if /proc is missing.
Fd open_for_readers(const Fd& file) {
  Fd reader(::open(text("/proc/self/fd/{}", file.get()).c_str(), O_RDONLY | O_CLOEXEC));
  return reader && ::flock(reader.get(), LOCK_SH | LOCK_NB) == 0 ? std::move(reader) : Fd();
}

bool is_unread(const Fd& file) {
  return ::flock(file.get(), LOCK_EX | LOCK_NB) == 0 && ::flock(file.get(), LOCK_UN) == 0;
}

// This is true on Linux itself. Where a sandbox differs, reusing a file would overwrite live
// tensors.
bool mappings_hold_locks() {
  static const bool they_do = [] {
    const Fd file = create_file();
    void* page = ::mmap(nullptr, 1, PROT_READ, MAP_PRIVATE, open_for_readers(file).get(), 0);
    if (page == MAP_FAILED) return false;
    const bool held = !is_unread(file);
    ::munmap(page, 1);
    return held;
  }();
  return they_do;
}

// `transfer` is pread or pwrite, which may each stop short.
template <typename Byte, typename Transfer>
void transfer_all(Transfer transfer, const Fd& file, Byte* data, std::size_t size,
                  std::size_t offset) {
  for (std::size_t done = 0; done < size;) {
    const ssize_t count =
        transfer(file.get(), data + done, size - done, static_cast<off_t>(offset + done));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) throw system_error("copy a message through shared memory");
    done += static_cast<std::size_t>(count);
  }
}

Bytes map(const Fd& file, std::size_t size, int flags, SharedFd to_pass_on,
          int access = PROT_READ | PROT_WRITE) {
  void* start = ::mmap(nullptr, size, access, flags, file.get(), 0);
  if (start == MAP_FAILED) throw system_error("map shared memory");
  ++mappings;
  std::shared_ptr<void> owner(start, [size](void* mapped) {
    ::munmap(mapped, size);
    --mappings;
  });
  return {std::move(owner), {static_cast<std::byte*>(start), size}, std::move(to_pass_on)};
}

void copy_into(const Bytes& target, std::span<const std::string_view> pieces) {
  char* end = reinterpret_cast<char*>(target.data());
  for (const std::string_view piece : pieces) end += piece.copy(end, piece.size());
}

}  // namespace

Bytes map_shared(SharedFd file, std::size_t size) {
  struct stat status{};
  if (size == 0 || ::fstat(file->get(), &status) != 0 || std::cmp_less(status.st_size, size)) {
    throw Error(Fault::protocol, "a peer's shared memory is smaller than its message");
  }
  if (mappings >= max_mappings) {
    const Bytes copy = Bytes::allocate(size);
    transfer_all(::pread, *file, copy.data(), size, 0);
    return copy;
  }
  const Fd& mapped = *file;
  return map(mapped, size, MAP_PRIVATE | MAP_NORESERVE, std::move(file));
}

Bytes allocate_shared(std::size_t size) {
  if (size == 0) return {};
  const auto file = std::make_shared<Fd>(create_file());
  if (::ftruncate(file->get(), static_cast<off_t>(size)) != 0) {
    throw system_error("allocate shared memory");
  }
  return map(*file, size, MAP_SHARED, file);
}

Bytes view_shared(const Fd& file, Access access) {
  struct stat status{};
  if (::fstat(file.get(), &status) != 0) throw system_error("map a peer's memory");
  return map(file, static_cast<std::size_t>(status.st_size), MAP_SHARED, nullptr,
             access == Access::write ? PROT_READ | PROT_WRITE : PROT_READ);
}

std::string local_domain() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network{};
  if (boot.empty() || ::stat("/proc/self/ns/net", &network) != 0) return {};
  return text("{}/{}", boot, network.st_ino);
}

Bytes Segments::join(std::span<const std::string_view> pieces) {
  std::size_t size = 0;
  for (const std::string_view piece : pieces) size += piece.size();
  check_frame_size(0, size);
  if (size < min_shared_size) {
    const Bytes body = Bytes::allocate(size);
    copy_into(body, pieces);
    return body;
  }

  Segment segment = take_unread(size);
  if (size <= segment.size) {
    if (segment.mapping.empty()) {
      segment.mapping = map(segment.file, segment.size, MAP_SHARED | MAP_POPULATE, nullptr);
    }
    copy_into(segment.mapping, pieces);
  } else {
    // Writing fills fresh pages without faulting on each, and without zeroing them first.
    segment = {std::move(segment.file)};
    for (const std::string_view piece : pieces) {
      transfer_all(::pwrite, segment.file, piece.data(), piece.size(), segment.size);
      segment.size += piece.size();
    }
  }
  Fd reader = mappings_hold_locks() ? open_for_readers(segment.file) : Fd();
  if (!reader) return map_shared(std::make_shared<Fd>(std::move(segment.file)), size);
  keep(std::move(segment));
  return map_shared(std::make_shared<Fd>(std::move(reader)), size);
}

Segments::Segment Segments::take_unread(std::size_t size) {
  const std::scoped_lock lock(mutex_);
  // A receiver that keeps the message keeps the whole file, so that must not be much larger.
  const auto fits = std::ranges::find_if(kept_, [&](const Segment& segment) {
    return segment.size >= size / 2 && segment.size <= size + (size / 4) && is_unread(segment.file);
  });
  if (fits == kept_.end()) return {create_file()};
  Segment segment = std::move(*fits);
  kept_.erase(fits);
  return segment;
}

void Segments::keep(Segment segment) {
  segment.written = Clock::now();
  const std::scoped_lock lock(mutex_);
  if (kept_.size() == max_kept) kept_.erase(kept_.begin());
  kept_.push_back(std::move(segment));
  if (!std::exchange(sweeping_, true)) loop_.after(keep_for, [this] { drop_stale(); });
}

void Segments::drop_stale() {
  std::vector<Segment> stale;  // Freeing pages is slow, so it comes after the lock.
  const std::scoped_lock lock(mutex_);
  while (!kept_.empty() && Clock::now() - kept_.front().written >= keep_for) {
    stale.push_back(std::move(kept_.front()));
    kept_.erase(kept_.begin());
  }
  sweeping_ = !kept_.empty();
  if (sweeping_) loop_.after(keep_for, [this] { drop_stale(); });
}

}  // namespace roost::net
