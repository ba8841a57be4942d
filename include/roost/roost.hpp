#pragma once

// Typed actors on meshes of processes, with supervision. See docs/actors/cpp.md.

#include "roost/error.hpp"
#include "roost/future.hpp"
#include "roost/mesh.hpp"
#include "roost/program.hpp"
