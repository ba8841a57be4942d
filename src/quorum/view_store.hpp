#pragma once

#include <memory>

#include "quorum/register.hpp"
#include "quorum/view.hpp"

namespace roost::quorum {

// Keeps the newest Record in a Register.
class ViewStore {
 public:
  struct Stored {
    std::uint64_t version = 0;  // 0, with an empty record, before the first write.
    Record record;
  };

  explicit ViewStore(std::shared_ptr<const Register> where) : register_(std::move(where)) {}
  explicit ViewStore(const std::filesystem::path& folder)
      : register_(std::make_shared<FolderRegister>(folder)) {}

  Stored load() const;
  bool compare_and_swap(std::uint64_t expected, const Record& record) const;

 private:
  std::shared_ptr<const Register> register_;
};

}  // namespace roost::quorum
