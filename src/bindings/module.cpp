#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "base/doorbell.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "bindings/recovery.hpp"
#include "bindings/support.hpp"
#include "net/token.hpp"

namespace roost::bindings {
namespace {

struct ErrorTypes {
  PyObject* any = nullptr;
  PyObject* gpu = nullptr;
};

void translate(const std::exception_ptr& thrown, void* payload) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const auto* types = static_cast<const ErrorTypes*>(payload);
    PyObject* type = error.kind() == Fault::gpu ? types->gpu : types->any;
    if (error.kind() == Fault::invalid_argument) type = PyExc_ValueError;
    if (error.kind() == Fault::timeout) type = PyExc_TimeoutError;
    PyErr_SetString(type, error.what());
  }
}

void bind_base(nb::module_& module) {
  const auto define = [&](const char* name, const char* doc, PyObject* base) {
    const std::string full = text("{}.{}", PyModule_GetName(module.ptr()), name);
    PyObject* type = PyErr_NewExceptionWithDoc(full.c_str(), doc, base, nullptr);
    module.attr(name) = nb::handle(type);
    return type;
  };
  static ErrorTypes types;
  types.any = define("RoostError", "The base of Roost's faults.", PyExc_RuntimeError);
  types.gpu = define("GpuError", "A GPU is missing, full or broken.", types.any);
  nb::register_exception_translator(translate, &types);

  module.def("random_id", &random_id);
  nb::class_<net::Token>(module, "Token")
      .def("__init__",
           [](net::Token* self, const nb::bytes& secret) {
             new (self) net::Token{std::string(chars_of(secret))};
           })
      .def(
          "__eq__",
          [](const net::Token& self, const net::Token& other) {
            return self.secret == other.secret;
          },
          nb::is_operator(), nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def("__hash__", [](const net::Token& self) { return self.secret.size(); })
      .def_static("generate", &net::Token::generate);
  // Subscriptions are weak, so the Python object must hold the shared pointer that they refer to.
  nb::class_<Doorbell>(module, "Doorbell")
      .def(nb::new_([] { return std::make_shared<Doorbell>(); }))
      .def("fileno", &Doorbell::descriptor)
      .def("ring", [](Doorbell& bell) { bell.ring(); })
      .def("take_tags", &Doorbell::take_tags)
      .def("take_ring", &Doorbell::take_ring)
      .def("listen", &Doorbell::listen)
      .def(
          "wait", [](Doorbell& bell, double seconds) { bell.wait(to_duration(seconds)); },
          ReleaseGil());
}

}  // namespace
}  // namespace roost::bindings

NB_MODULE(_core, module) {  // NOLINT
  namespace bindings = roost::bindings;
  // Daemon threads hold objects until the process ends.
  nanobind::set_leak_warnings(false);
  bindings::bind_base(module);
  bindings::bind_mesh(module);
  bindings::bind_bodies(module);
  bindings::bind_packing(module);
  bindings::bind_messages(module);
  bindings::bind_actor(module);
  bindings::bind_host(module);
  bindings::bind_device(module);
  bindings::bind_rdma(module);
  bindings::bind_all_reduce_group(module);
  bindings::bind_lighthouse(module);
  bindings::bind_vectors(module);
  bindings::bind_training(module);
  bindings::bind_recovery(module);
}
