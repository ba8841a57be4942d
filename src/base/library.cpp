#include "base/library.hpp"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <mutex>
#include <utility>

#include "base/error.hpp"
#include "base/text.hpp"

namespace roost {
namespace {

struct Preferences {
  std::mutex mutex;
  std::vector<std::string> folders;
};

Preferences& preferences() {
  static Preferences instance;
  return instance;
}

// A wheel may have put a hash after the stem, which is accepted. A plug-in such as libnccl-net.so
// has a word there, which is not.
bool has_stem(std::string_view path, std::string_view stem) {
  constexpr std::size_t with_hash = 9;
  std::string_view rest = path.substr(path.rfind('/') + 1);
  if (!rest.starts_with(stem)) return false;
  rest.remove_prefix(stem.size());
  if (rest.starts_with('-') && rest.find_first_not_of("0123456789abcdef", 1) == with_hash) {
    rest.remove_prefix(with_hash);
  }
  return rest.starts_with(".so");
}

}  // namespace

Library::Library(void* handle) : handle_(handle) {
  link_map* entry = nullptr;
  if (::dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&entry)) == 0) path_ = entry->l_name;
}

std::optional<Library> Library::loaded(std::string_view stem) {
  std::vector<std::string> paths;
  ::dl_iterate_phdr(
      [](dl_phdr_info* object, std::size_t, void* found) {
        static_cast<std::vector<std::string>*>(found)->emplace_back(object->dlpi_name);
        return 0;
      },
      &paths);
  for (const std::string& path : paths) {
    if (!has_stem(path, stem)) continue;
    if (void* handle = ::dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD)) return Library(handle);
  }
  return std::nullopt;
}

Library Library::open(std::string_view stem, const std::vector<std::string>& versions,
                      const std::vector<std::string>& last_folders) {
  if (auto library = loaded(stem)) return std::move(*library);
  std::unique_lock lock(preferences().mutex);
  std::vector<std::string> folders = preferences().folders;
  lock.unlock();
  folders.emplace_back();
  folders.insert(folders.end(), last_folders.begin(), last_folders.end());

  std::string trouble;
  for (const std::string& folder : folders) {
    for (const std::string& version : versions) {
      const std::string path =
          text("{}{}{}.so{}", folder, folder.empty() ? "" : "/", stem, version);
      if (void* handle = ::dlopen(path.c_str(), RTLD_LAZY)) return Library(handle);
      const std::string_view cause = ::dlerror();  // NOLINT(concurrency-mt-unsafe): per thread.
      const bool is_absent = cause.starts_with(path + ": cannot open");
      if (!is_absent && trouble.empty()) trouble = cause;
    }
  }
  throw Error(Fault::system, trouble.empty() ? text("{} is not installed", stem)
                                             : text("{} does not load: {}", stem, trouble));
}

void Library::prefer_folders(std::vector<std::string> folders) {
  const std::scoped_lock lock(preferences().mutex);
  preferences().folders = std::move(folders);
}

void* Library::address_of(const char* name) const { return ::dlsym(handle_, name); }

void Library::throw_lacking(const char* name) const {
  throw Error(Fault::system, text("{} is too old, as it lacks {}", path_, name));
}

}  // namespace roost
