#pragma once

#include "actor/runtime.hpp"
#include "bindings/support.hpp"

namespace roost::bindings {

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
