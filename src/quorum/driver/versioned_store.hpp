#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace roost::quorum {

// A durable value that changes only by compare-and-swap. It is thread-safe, and both calls may
// block and throw.
class VersionedStore {
 public:
  struct Value {
    std::uint64_t version = 0;  // Before the first write it is 0, and there are no bytes.
    std::string bytes;
  };

  VersionedStore() = default;
  VersionedStore(const VersionedStore&) = delete;
  VersionedStore& operator=(const VersionedStore&) = delete;
  virtual ~VersionedStore() = default;

  virtual Value load() const = 0;
  // Stores version `expected` + 1. Returns false if another writer has written since `expected`.
  virtual bool compare_and_swap(std::uint64_t expected, const std::string& bytes) const = 0;
  virtual std::string name() const = 0;
};

// Stores each version as a numbered file in a folder. It takes no lock, so a lighthouse that
// freezes while writing cannot block its successor. It keeps spare files to write into when the
// disk is full.
class VersionedFolder : public VersionedStore {
 public:
  explicit VersionedFolder(std::filesystem::path folder) : folder_(std::move(folder)) {}

  Value load() const override;
  bool compare_and_swap(std::uint64_t expected, const std::string& bytes) const override;
  std::string name() const override { return folder_.string(); }

 private:
  std::filesystem::path path_of(std::uint64_t version) const;
  std::uint64_t newest_version() const;

  std::filesystem::path folder_;
};

}  // namespace roost::quorum
