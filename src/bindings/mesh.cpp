#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/blocks.hpp"
#include "bindings/support.hpp"
#include "net/codec.hpp"
#include "roost/region.hpp"

namespace roost::bindings {
namespace {

using mesh::Region;

template <auto field>
auto of_each_dimension(const Region& region) {
  return convert_each(region.dimensions(), field);
}

using CutPairs = std::vector<std::pair<std::size_t, std::size_t>>;

std::vector<mesh::Cut> cuts_from(const CutPairs& pairs) {
  return convert_each(pairs, [](const auto& pair) { return mesh::Cut{pair.first, pair.second}; });
}

auto pairs_from(const std::vector<mesh::Move>& moves) {
  return convert_each(moves,
                      [](const auto& move) { return std::pair(move.peer, pair_from(move.part)); });
}

void bind_blocks(nb::module_& module) {
  using mesh::Sizes;
  using mesh::Sources;
  using Own = std::optional<std::uint32_t>;
  module.def("block_of",
             [](const Sizes& shape, const Sizes& sizes, const CutPairs& cuts, std::int64_t rank) {
               return pair_from(mesh::block_of(shape, sizes, cuts_from(cuts), rank));
             });
  module.def("blocks_of", [](const Sizes& shape, const Sizes& sizes, const CutPairs& cuts) {
    return convert_each(mesh::blocks_of(shape, sizes, cuts_from(cuts)), pair_from);
  });
  module.def("run_length", [](const BlockPair& part, const BlockPair& whole) {
    return run_length(block_from(part), block_from(whole));
  });
  nb::class_<Sources>(module, "Sources")
      .def("__init__",
           [](Sources* self, const std::vector<BlockPair>& blocks) {
             new (self) Sources(convert_each(blocks, block_from));
           })
      .def(
          "reads",
          [](const Sources& self, const BlockPair& wanted, std::uint64_t reader, Own own) {
            return pairs_from(self.reads(block_from(wanted), reader, own));
          },
          nb::arg("wanted"), nb::arg("reader"), nb::arg("own").none())
      .def("readers_of", [](const Sources& self, std::uint32_t source,
                            const std::vector<BlockPair>& wanted, const std::vector<Own>& own) {
        return pairs_from(self.readers_of(source, convert_each(wanted, block_from), own));
      });
}

}  // namespace

void bind_mesh(nb::module_& module) {
  bind_blocks(module);
  nb::class_<Region>(module, "Region")
      .def_static("whole", &Region::whole)
      .def_prop_ro("labels", &of_each_dimension<&Region::Dimension::label>)
      .def_prop_ro("sizes", &of_each_dimension<&Region::Dimension::size>)
      .def("__len__", &Region::size)
      .def("coordinates", &Region::coordinates)
      .def("rank_at", &Region::rank_at)
      .def("ranks", &Region::ranks)
      .def("select", &Region::select)
      .def("narrow", &Region::narrow)
      .def("flatten", &Region::flatten)
      .def("split", &Region::split)
      .def("extent", &Region::extent)
      .def("__getstate__", [](const Region& region) { return to_python(net::encode(region)); })
      .def("__setstate__", [](Region& region, const nb::bytes& bytes) {
        new (&region) Region(net::decode<Region>(chars_of(bytes)));
      });
}

}  // namespace roost::bindings
