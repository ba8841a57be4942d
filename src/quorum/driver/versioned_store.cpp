#include "quorum/driver/versioned_store.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <utility>

#include "base/error.hpp"
#include "base/fd.hpp"
#include "base/random.hpp"
#include "base/text.hpp"

namespace roost::quorum {
namespace {

// A listing can miss a file that is added while it runs, so some older versions must remain.
constexpr std::uint64_t versions_kept = 16;
// A fault uses two or three. On a full disk, pruning a version frees the room for a new one.
constexpr int spare_files = 16;
constexpr std::size_t room_to_grow = 2048;

std::filesystem::path spare_in(const std::filesystem::path& folder, int number) {
  return folder / text("spare-{}", number);
}

// Reserves disk space for values of about this size, as far as there is any.
void keep_spares(const std::filesystem::path& folder, std::size_t size) {
  for (int number = 0; number < spare_files; ++number) {
    const auto spare = spare_in(folder, number);
    struct stat facts{};
    if (::stat(spare.c_str(), &facts) == 0 && std::cmp_greater_equal(facts.st_size, size)) continue;
    // A spare is replaced and never grown in place, since another writer may have published it
    // meanwhile.
    const auto draft = folder / text("draft-{:016x}", random_id());
    const Fd file(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644));
    if (!file || ::posix_fallocate(file.get(), 0, static_cast<off_t>(size + room_to_grow)) != 0 ||
        ::rename(draft.c_str(), spare.c_str()) != 0) {
      ::unlink(draft.c_str());
      return;
    }
  }
}

bool take_spare(const std::filesystem::path& folder, const std::filesystem::path& draft) {
  for (int number = 0; number < spare_files; ++number) {
    if (::rename(spare_in(folder, number).c_str(), draft.c_str()) == 0) return true;
  }
  return false;
}

void write_durably(const std::filesystem::path& path, std::string_view bytes) {
  const std::string action = text("write {}", path.string());
  const Fd file = Fd::checked(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0644), action);
  const auto size = static_cast<off_t>(bytes.size());
  while (!bytes.empty()) {
    const ssize_t written = ::write(file.get(), bytes.data(), bytes.size());
    if (written < 0) throw system_error(action);
    bytes.remove_prefix(static_cast<std::size_t>(written));
  }
  if (::ftruncate(file.get(), size) != 0 || ::fsync(file.get()) != 0) throw system_error(action);
}

// If the disk is full, this overwrites a spare file, whose blocks are already allocated.
void write_draft(const std::filesystem::path& draft, std::string_view bytes) {
  try {
    write_durably(draft, bytes);
  } catch (const Error&) {
    if (!take_spare(draft.parent_path(), draft)) throw;
    write_durably(draft, bytes);
  }
}

std::string read_all(const Fd& file, const std::filesystem::path& path) {
  std::string bytes;
  std::array<char, 4096> block{};
  while (const ssize_t count = ::read(file.get(), block.data(), block.size())) {
    if (count < 0) throw system_error(text("read {}", path.string()));
    bytes.append(block.data(), static_cast<std::size_t>(count));
  }
  return bytes;
}

// Returns false if the name is taken.
bool publish(const std::filesystem::path& draft, const std::filesystem::path& name) {
  // NFS has no exclusive rename, and some other file systems have no links.
  if (::renameat2(AT_FDCWD, draft.c_str(), AT_FDCWD, name.c_str(), RENAME_NOREPLACE) == 0) {
    return true;
  }
  if (errno != EEXIST && ::link(draft.c_str(), name.c_str()) == 0) return true;
  if (errno != EEXIST) throw system_error(text("create {}", name.string()));
  return false;
}

}  // namespace

VersionedStore::Value VersionedFolder::load() const {
  for (int attempt = 0; attempt < 8; ++attempt) {
    const std::uint64_t version = newest_version();
    if (version == 0) return {};
    const Fd stream(::open(path_of(version).c_str(), O_RDONLY | O_CLOEXEC));
    if (!stream) continue;  // It has been pruned since the listing.
    return {version, read_all(stream, path_of(version))};
  }
  throw system_error(text("read the newest view in {}", folder_.string()));
}

bool VersionedFolder::compare_and_swap(std::uint64_t expected, const std::string& bytes) const {
  const std::uint64_t version = expected + 1;
  const auto draft = folder_ / text("draft-{:016x}", random_id());
  bool published = false;
  try {
    write_draft(draft, bytes);
    published = publish(draft, path_of(version));
  } catch (const Error&) {
    ::unlink(draft.c_str());
    throw;
  }
  ::unlink(draft.c_str());
  // A writer that is far behind finds its file name free, because that version has been pruned.
  if (!published || newest_version() != version) return false;

  const Fd folder(::open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  ::fsync(folder.get());
  if (version > versions_kept) ::unlink(path_of(version - versions_kept).c_str());
  keep_spares(folder_, bytes.size());
  return true;
}

std::filesystem::path VersionedFolder::path_of(std::uint64_t version) const {
  return folder_ / text("{}.view", version);
}

std::uint64_t VersionedFolder::newest_version() const {
  std::uint64_t newest = 0;
  std::error_code failure;
  for (std::filesystem::directory_iterator entry(folder_, failure);
       !failure && entry != std::filesystem::directory_iterator(); entry.increment(failure)) {
    const std::string name = entry->path().filename();
    std::uint64_t version = 0;
    std::from_chars(name.data(), name.data() + name.size(), version);
    if (entry->path() == path_of(version)) newest = std::max(newest, version);
  }
  if (failure) {
    throw Error(Fault::system, text("cannot list {}: {}", folder_.string(), failure.message()));
  }
  return newest;
}

}  // namespace roost::quorum
