#include "bindings/bodies.hpp"

#include <array>
#include <deque>

namespace roost::bindings {
namespace {

constexpr std::size_t max_copied_size = std::size_t{32} << 10;
constexpr int max_plain_values = 64;

class View {
 public:
  explicit View(nb::handle exporter) {
    if (PyObject_GetBuffer(exporter.ptr(), &view_, PyBUF_SIMPLE) != 0) throw nb::python_error();
  }
  View(const View&) = delete;
  View& operator=(const View&) = delete;
  ~View() { PyBuffer_Release(&view_); }

  std::string_view chars() const {
    return {static_cast<const char*>(view_.buf), static_cast<std::size_t>(view_.len)};
  }

 private:
  Py_buffer view_{};
};

int export_buffer(PyObject* self, Py_buffer* view, int flags) {
  const Bytes& body = *nb::inst_ptr<Bytes>(self);
  return PyBuffer_FillInfo(view, self, body.data(), static_cast<Py_ssize_t>(body.size()), 0, flags);
}

// NOLINTNEXTLINE(misc-no-recursion): `budget` bounds it.
bool is_plain(PyObject* value, int& budget) {
  if (--budget < 0) return false;
  if (value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) ||
      PyFloat_CheckExact(value)) {
    return true;
  }
  if (PyUnicode_CheckExact(value) || PyBytes_CheckExact(value)) {
    return nb::len(value) <= max_copied_size;
  }
  if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
      if (!is_plain(PySequence_Fast_GET_ITEM(value, i), budget)) return false;
    }
    return true;
  }
  if (!PyDict_CheckExact(value)) return false;
  PyObject* key = nullptr;
  PyObject* item = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(value, &position, &key, &item) != 0;) {
    if (!is_plain(key, budget) || !is_plain(item, budget)) return false;
  }
  return true;
}

}  // namespace

Bytes body_from(actor::Runtime& runtime, nb::handle pieces) {
  if (PyBytes_CheckExact(pieces.ptr())) return Bytes::copy_of(View(pieces).chars());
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
  module.def(
      "is_plain",
      [](nb::handle value) {
        int budget = max_plain_values;
        return is_plain(value.ptr(), budget);
      },
      nb::arg().none(), "Whether it is a few small values of the built-in types.");
}

}  // namespace roost::bindings
