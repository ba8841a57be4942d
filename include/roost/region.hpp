#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

namespace roost::mesh {

constexpr std::uint32_t max_ranks = 1U << 24;

// A strided, labelled selection of the ranks of a mesh. An *index* counts the selected ranks in
// row-major order; a *rank* is a position in the whole mesh.
class Region {
 public:
  struct Dimension {
    std::string label;
    std::uint32_t size = 0;
    std::uint32_t stride = 0;
    auto fields() { return std::tie(label, size, stride); }
    bool operator==(const Dimension&) const = default;
  };

  Region() = default;  // No dimensions, one rank.
  Region(std::uint32_t offset, std::vector<Dimension> dimensions);
  static Region whole(const std::vector<std::string>& labels,
                      const std::vector<std::int64_t>& sizes);

  std::uint32_t offset() const { return offset_; }
  const std::vector<Dimension>& dimensions() const { return dimensions_; }
  std::uint32_t size() const;

  std::vector<std::uint32_t> coordinates(std::uint32_t index) const;
  std::uint32_t rank_at(std::uint32_t index) const;
  std::vector<std::uint32_t> ranks() const;

  // Keeps one position of a dimension and drops the dimension.
  Region select(std::string_view label, std::uint32_t position) const;
  // Keeps positions start, start + step, ... below stop.
  Region narrow(std::string_view label, std::uint32_t start, std::uint32_t stop,
                std::uint32_t step) const;

  // One dimension in place of all. The ranks must be evenly spaced.
  Region flatten(std::string label) const;
  // Several dimensions in place of one, the first of them outermost.
  Region split(std::string_view label, const std::vector<std::string>& labels,
               const std::vector<std::int64_t>& sizes) const;

  // The same labels and sizes, over ranks from 0.
  Region extent() const;

  auto fields() { return std::tie(offset_, dimensions_); }
  bool operator==(const Region&) const = default;

 private:
  std::size_t axis_of(std::string_view label) const;

  std::uint32_t offset_ = 0;
  std::vector<Dimension> dimensions_;
};

}  // namespace roost::mesh
