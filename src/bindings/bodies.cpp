#include "bindings/bodies.hpp"

#include <array>
#include <deque>

namespace roost::bindings {
namespace {

constexpr std::size_t max_copied_size = std::size_t{32} << 10;

int export_buffer(PyObject* self, Py_buffer* view, int flags) {
  const Bytes& body = *nb::inst_ptr<Bytes>(self);
  return PyBuffer_FillInfo(view, self, body.data(), static_cast<Py_ssize_t>(body.size()), 0, flags);
}

}  // namespace

Bytes body_from(actor::Runtime& runtime, nb::handle pieces) {
  if (PyBytes_CheckExact(pieces.ptr())) return runtime.join({{View(pieces).chars()}});
  std::deque<View> views;
  std::vector<std::string_view> chars;
  std::size_t size = 0;
  for (const nb::handle piece : pieces) {
    chars.push_back(views.emplace_back(piece).chars());
    size += chars.back().size();
  }
  if (size < net::min_shared_size) return runtime.join(chars);
  const WithoutGil released;
  return runtime.join(chars);
}

nb::object body_to_python(const Bytes& body) {
  if (body.size() <= max_copied_size) return to_python(body.chars());
  PyObject* view = PyMemoryView_FromObject(nb::cast(Bytes(body)).ptr());
  if (view == nullptr) throw nb::python_error();
  return nb::steal(view);
}

void bind_bodies(nb::module_& module) {
  static std::array<PyType_Slot, 2> slots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(export_buffer)}, {0, nullptr}}};
  const nb::class_<Bytes> body(module, "Body", nb::type_slots(slots.data()));
}

}  // namespace roost::bindings
