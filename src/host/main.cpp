#include "host/serve.hpp"

int main() { roost::host::serve_as_agent(); }
