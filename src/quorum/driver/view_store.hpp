#pragma once

#include <memory>

#include "quorum/driver/versioned_store.hpp"
#include "quorum/view.hpp"

namespace roost::quorum {

// Keeps the newest ViewRecord in a VersionedStore.
class ViewStore {
 public:
  struct Stored {
    std::uint64_t version = 0;  // Before the first write it is 0, and the record is empty.
    ViewRecord record;
  };

  explicit ViewStore(std::shared_ptr<const VersionedStore> where) : store_(std::move(where)) {}
  explicit ViewStore(const std::filesystem::path& folder)
      : store_(std::make_shared<VersionedFolder>(folder)) {}

  Stored load() const;
  bool compare_and_swap(std::uint64_t expected, const ViewRecord& record) const;

 private:
  std::shared_ptr<const VersionedStore> store_;
};

}  // namespace roost::quorum
