#pragma once

// What the double of libibverbs was last asked for.
struct FabricUse {
  int partition_key_index;
  int service_level;
  int traffic_class;
  int timeout;
  bool relaxed_ordering;
};

extern "C" FabricUse double_fabric_use();
