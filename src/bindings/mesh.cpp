#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/support.hpp"
#include "mesh/region.hpp"
#include "net/codec.hpp"

namespace roost::bindings {
namespace {

using mesh::Region;

struct RegionState {
  std::uint32_t offset = 0;
  std::vector<Region::Dimension> dimensions;
};

template <auto field>
auto of_each_dimension(const Region& region) {
  return convert_each(region.dimensions(), field);
}

}  // namespace

void bind_mesh(nb::module_& module) {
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
      .def("__getstate__",
           [](const Region& region) {
             return to_python(net::encode(RegionState{region.offset(), region.dimensions()}));
           })
      .def("__setstate__", [](Region& region, const nb::bytes& bytes) {
        auto state = net::decode<RegionState>(chars_of(bytes));
        new (&region) Region(state.offset, std::move(state.dimensions));
      });
}

}  // namespace roost::bindings
