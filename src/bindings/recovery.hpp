#pragma once

#include <nanobind/nanobind.h>

namespace roost::bindings {

void bind_recovery(nanobind::module_& module);

}  // namespace roost::bindings
