#include "roost/region.hpp"

#include <ranges>
#include <set>
#include <utility>

#include "base/error.hpp"
#include "base/text.hpp"

namespace roost::mesh {

Region::Region(std::uint32_t offset, std::vector<Dimension> dimensions)
    : offset_(offset), dimensions_(std::move(dimensions)) {
  std::set<std::string_view> labels;
  for (const Dimension& dimension : dimensions_) {
    if (!labels.insert(dimension.label).second) {
      throw Error(Fault::invalid_argument,
                  text("two dimensions are labelled '{}'; rename one", dimension.label));
    }
  }
}

Region Region::whole(const std::vector<std::string>& labels,
                     const std::vector<std::int64_t>& sizes) {
  if (labels.size() != sizes.size()) {
    throw Error(Fault::invalid_argument,
                text("{} labels were given for {} sizes", labels.size(), sizes.size()));
  }
  std::vector<Dimension> dimensions(labels.size());
  std::uint32_t stride = 1;
  for (std::size_t axis = labels.size(); axis-- > 0;) {
    if (sizes[axis] < 1 || std::cmp_greater(sizes[axis], max_ranks / stride)) {
      throw Error(Fault::invalid_argument,
                  text("dimension '{}' has size {}; a mesh holds from 1 to {} ranks", labels[axis],
                       sizes[axis], max_ranks));
    }
    dimensions[axis] = {labels[axis], static_cast<std::uint32_t>(sizes[axis]), stride};
    stride *= dimensions[axis].size;
  }
  return {0, std::move(dimensions)};
}

std::uint32_t Region::size() const {
  std::uint32_t count = 1;
  for (const Dimension& dimension : dimensions_) count *= dimension.size;
  return count;
}

std::vector<std::uint32_t> Region::coordinates(std::uint32_t index) const {
  if (index >= size()) {
    throw Error(Fault::invalid_argument, text("rank {} is outside a mesh of {}", index, size()));
  }
  std::vector<std::uint32_t> point(dimensions_.size());
  for (std::size_t axis = point.size(); axis-- > 0;) {
    point[axis] = index % dimensions_[axis].size;
    index /= dimensions_[axis].size;
  }
  return point;
}

std::uint32_t Region::rank_at(std::uint32_t index) const {
  const auto point = coordinates(index);
  std::uint32_t rank = offset_;
  for (std::size_t axis = 0; axis < point.size(); ++axis) {
    rank += point[axis] * dimensions_[axis].stride;
  }
  return rank;
}

std::vector<std::uint32_t> Region::ranks() const {
  std::vector<std::uint32_t> all(size());
  for (std::uint32_t index = 0; index < all.size(); ++index) all[index] = rank_at(index);
  return all;
}

Region Region::select(std::string_view label, std::uint32_t position) const {
  Region region = narrow(label, position, position + 1, 1);
  region.dimensions_.erase(region.dimensions_.begin() +
                           static_cast<std::ptrdiff_t>(axis_of(label)));
  return region;
}

Region Region::narrow(std::string_view label, std::uint32_t start, std::uint32_t stop,
                      std::uint32_t step) const {
  Region region = *this;
  Dimension& dimension = region.dimensions_[axis_of(label)];
  if (start >= stop || stop > dimension.size || step == 0) {
    throw Error(Fault::invalid_argument,
                text("{}:{}:{} selects nothing from '{}', which has size {}", start, stop, step,
                     label, dimension.size));
  }
  region.offset_ += start * dimension.stride;
  dimension.size = ((stop - start - 1) / step) + 1;
  if (dimension.size > 1) dimension.stride *= step;
  return region;
}

Region Region::flatten(std::string label) const {
  Dimension flat{std::move(label), 1, 1};
  for (const Dimension& dimension : std::views::reverse(dimensions_)) {
    if (dimension.size == 1) continue;
    if (flat.size == 1) flat.stride = dimension.stride;
    if (dimension.stride != flat.stride * flat.size) {
      throw Error(
          Fault::invalid_argument,
          text("cannot flatten a sparse mesh: the slice leaves gaps along '{}'", dimension.label));
    }
    flat.size *= dimension.size;
  }
  return {offset_, {flat}};
}

Region Region::split(std::string_view label, const std::vector<std::string>& labels,
                     const std::vector<std::int64_t>& sizes) const {
  std::vector<Dimension> dimensions = dimensions_;
  const auto old = dimensions.begin() + static_cast<std::ptrdiff_t>(axis_of(label));
  Region parts = whole(labels, sizes);
  if (parts.size() != old->size) {
    throw Error(Fault::invalid_argument,
                text("'{}' has size {}, and its parts come to {}", label, old->size, parts.size()));
  }
  for (Dimension& part : parts.dimensions_) part.stride *= old->stride;
  dimensions.insert(dimensions.erase(old), parts.dimensions_.begin(), parts.dimensions_.end());
  return {offset_, std::move(dimensions)};
}

Region Region::extent() const {
  Region region = *this;
  region.offset_ = 0;
  std::uint32_t stride = 1;
  for (Dimension& dimension : std::views::reverse(region.dimensions_)) {
    dimension.stride = std::exchange(stride, stride * dimension.size);
  }
  return region;
}

std::size_t Region::axis_of(std::string_view label) const {
  for (std::size_t axis = 0; axis < dimensions_.size(); ++axis) {
    if (dimensions_[axis].label == label) return axis;
  }
  throw Error(Fault::invalid_argument, text("the mesh has no dimension '{}'", label));
}

}  // namespace roost::mesh
