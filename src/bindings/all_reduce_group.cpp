#include "collective/all_reduce_group.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/tensors.hpp"
#include "net/codec.hpp"

namespace roost::bindings {

void bind_all_reduce_group(nb::module_& module) {
  using collective::AllReduceGroup;
  nb::class_<AllReduceGroup>(module, "AllReduceGroup")
      .def(nb::init<const net::Address&, net::Token, bool>())
      .def_prop_ro(
          "endpoint",
          [](const AllReduceGroup& self) { return to_python(net::encode(self.endpoint())); })
      .def_prop_ro("epoch", &AllReduceGroup::epoch)
      .def("abort", &AllReduceGroup::abort)
      .def("join",
           [](AllReduceGroup& self, std::uint64_t epoch, const std::vector<nb::bytes>& encoded) {
             const auto ranks = convert_each(encoded, [](const nb::bytes& each) {
               return net::decode<collective::Endpoint>(chars_of(each));
             });
             const WithoutGil released;
             self.join(epoch, ranks);
           })
      .def(
          "sum",
          [](AllReduceGroup& self, const ByteArray& addend, const ByteArray& result) {
            const WithoutGil released;
            self.sum(view_of(addend), view_of(result));
          },
          nb::sig("def sum(self, addend: object, result: object, /) -> None"));
}

}  // namespace roost::bindings
