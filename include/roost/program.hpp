#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "roost/region.hpp"

namespace roost {

// Call it first in main(), and return what it returns. Procs and the host agent are this same
// program, and in them it never returns. In the controller it runs `controller`, and then stops
// what that has spawned. An exception from `controller` is printed, and gives status 1.
int run(int argc, char** argv, const std::function<int()>& controller);

// One rank of a mesh has failed. Its owner's `bool supervise(const MeshFailure&)` gets this.
struct MeshFailure {
  std::string mesh_name;
  std::uint32_t rank = 0;  // In the mesh as it was spawned.
  std::string cause;
  bool proc_died = false;

  std::string report() const;
};

// Gets the failures of meshes that no actor owns, on a background thread. Without one, a failure is
// printed and the program ends with status 1.
void on_unhandled_failure(std::function<void(const MeshFailure&)> hook);

struct Point {
  std::uint32_t rank = 0;
  mesh::Region extent;
};

// The running actor's position in the slice that the current message was sent to.
Point current_rank();

// Serves this machine as a host, until a controller of the same program shuts it down.
void run_worker(const std::string& address, const std::string& token);

}  // namespace roost
