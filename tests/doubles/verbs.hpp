#pragma once

// What the double of libibverbs was last asked for.
struct FabricUse {
  int partition_key_index = -1;
  int service_level = -1;
  int traffic_class = -1;
  int timeout = -1;
  bool relaxed_ordering = false;
};

extern "C" FabricUse double_fabric_use();
