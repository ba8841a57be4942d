#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace roost {

// A vendor's shared library, loaded at run time and never unloaded. It is thread-safe.
class Library {
 public:
  // `stem` is the library's name without ".so". A copy that the process has already loaded is used
  // first, since a second copy would have its own state. Then it tries the preferred folders, the
  // system's search path, and `last_folders`. Throws if it finds none.
  static Library open(std::string_view stem, const std::vector<std::string>& versions,
                      const std::vector<std::string>& last_folders = {});
  static std::optional<Library> loaded(std::string_view stem);
  // Sets the preferred folders, which hold the copies that torch would load.
  static void prefer_folders(std::vector<std::string> folders);

  const std::string& path() const { return path_; }

  // Sets `entry` to null if the library lacks that function.
  template <typename Function>
  void find(Function*& entry, const char* name) const {
    entry = reinterpret_cast<Function*>(address_of(name));
  }

  template <typename Function>
  void require(Function*& entry, const char* name) const {
    find(entry, name);
    if (entry == nullptr) throw_lacking(name);
  }

 private:
  explicit Library(void* handle);
  void* address_of(const char* name) const;
  [[noreturn]] void throw_lacking(const char* name) const;

  void* handle_;
  std::string path_;
};

}  // namespace roost
