#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/support.hpp"
#include "collective/nccl.hpp"
#include "device/driver.hpp"
#include "device/fatal.hpp"

namespace roost::bindings {

void bind_device(nb::module_& module) {
  using device::DeviceFacts;
  using device::Survey;
  nb::enum_<device::Platform>(module, "Platform")
      .value("NONE", device::Platform::none)
      .value("CUDA", device::Platform::cuda)
      .value("ROCM", device::Platform::rocm);
  nb::class_<DeviceFacts>(module, "DeviceFacts")
      .def_ro("name", &DeviceFacts::name)
      .def_ro("bus", &DeviceFacts::bus)
      .def_ro("memory", &DeviceFacts::memory);
  nb::class_<Survey>(module, "Survey")
      .def_ro("platform", &Survey::platform)
      .def_ro("release", &Survey::release)
      .def_ro("library", &Survey::library)
      .def_ro("gpus", &Survey::gpus)
      .def_ro("why_none", &Survey::why_none)
      .def_ro("is_broken", &Survey::is_broken);

  module.def("prefer_library_folders", &Library::prefer_folders);
  module.def("has_gpu_library", &device::has_gpu_library, ReleaseGil());
  module.def("survey_gpus", &device::survey, nb::rv_policy::reference, ReleaseGil());
  module.def("describe_nccl", [] { return collective::Nccl::get().describe(); }, ReleaseGil());
  module.def("try_gpu", &device::try_gpu, ReleaseGil());
  module.def("make_nccl_id", [](int gpu) {
    std::string communicator_id;
    {
      const WithoutGil released;
      communicator_id = collective::Nccl::get().make_communicator_id(gpu);
    }
    return to_python(communicator_id);
  });
  module.def("try_nccl", [](int gpu, const nb::bytes& communicator_id, std::uint32_t rank,
                            std::uint32_t ranks, double seconds) {
    const std::string copy(chars_of(communicator_id));
    const WithoutGil released;
    collective::try_nccl(gpu, copy, rank, ranks, to_duration(seconds));
  });
  module.def("record_fatal_gpu_faults_in",
             [](int descriptor) { device::record_fatal_faults_in(Fd(descriptor)); });
}

}  // namespace roost::bindings
