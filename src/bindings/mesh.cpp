#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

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
      .def("flatten", &Region::flatten)
      .def("split", &Region::split)
      .def("extent", &Region::extent)
      .def("__getstate__", [](const Region& region) { return to_python(net::encode(region)); })
      .def("__setstate__", [](Region& region, const nb::bytes& bytes) {
        new (&region) Region(net::decode<Region>(chars_of(bytes)));
      });
}

}  // namespace roost::bindings
