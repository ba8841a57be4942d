#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace roost {

// A vendor's shared library. It stays loaded for good. Any thread.
class Library {
 public:
  // `stem` is its name without ".so". The copy that the process has loaded comes first, since a
  // second one would have a state of its own. Then come the preferred folders, the system's own
  // search, and `last_folders`. Throws if there is none.
  static Library open(std::string_view stem, const std::vector<std::string>& versions,
                      const std::vector<std::string>& last_folders = {});
  static std::optional<Library> loaded(std::string_view stem);
  // Where the copies lie that torch would load.
  static void prefer_folders(std::vector<std::string> folders);

  const std::string& path() const { return path_; }

  // Null if it lacks that function.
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
