#pragma once

#include "actor/runtime.hpp"
#include "bindings/support.hpp"

namespace roost::bindings {

// The memory of an object that exports a buffer.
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

// From `bytes`, or from a list of buffers to put end to end.
Bytes body_from(actor::Runtime& runtime, nb::handle pieces);
// To `bytes` if it is small, and otherwise to a writable memoryview, without a copy.
nb::object body_to_python(const Bytes& body);

// Where a Python Endpoint or Port sends. It is kept in this form so that a send converts only the
// body.
struct Recipient {
  actor::Destination to;
  actor::Envelope envelope;
};

}  // namespace roost::bindings
