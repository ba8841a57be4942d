#pragma once

#include <cstdint>
#include <filesystem>

#include "quorum/view.hpp"

namespace roost::quorum {

// Keeps the newest Record in a folder, as one numbered file per version. It takes no lock, so a
// lighthouse that freezes while writing cannot hold up its successor.
class ViewStore {
 public:
  struct Stored {
    std::uint64_t version = 0;  // 0, with an empty record, before the first write.
    Record record;
  };

  explicit ViewStore(std::filesystem::path folder) : folder_(std::move(folder)) {}

  Stored load() const;
  // Stores version `expected` + 1 durably, unless somebody else has written since `expected`.
  bool compare_and_swap(std::uint64_t expected, const Record& record) const;

 private:
  std::filesystem::path path_of(std::uint64_t version) const;
  std::uint64_t newest_version() const;

  std::filesystem::path folder_;
};

}  // namespace roost::quorum
