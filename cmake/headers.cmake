# The header-only libraries, as the target roost_headers: from their PyPI packages if Python has
# them, and otherwise from the system.

execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import sys; print(';'.join(p + '/cmeel.prefix/include' for p in sys.path if p), end='')"
  OUTPUT_VARIABLE pypi_includes)

# Not cached, because pip's build environment moves from one build to the next.
find_path(boost_include boost/hash2/sha2.hpp HINTS ${pypi_includes} NO_CACHE)
find_path(fmt_include fmt/base.h HINTS ${pypi_includes} NO_CACHE)
if(NOT boost_include OR NOT fmt_include)
  message(FATAL_ERROR "Roost needs the headers of Boost 1.88 and fmt 11.1, or later. "
                      "`pip install cmeel-boost cmeel-fmt` provides them.")
endif()

# For the same reason, the compiler gets paths that stay the same, or ccache would never hit.
file(MAKE_DIRECTORY ${CMAKE_BINARY_DIR}/headers)
file(CREATE_LINK ${boost_include}/boost ${CMAKE_BINARY_DIR}/headers/boost SYMBOLIC)
file(CREATE_LINK ${fmt_include}/fmt ${CMAKE_BINARY_DIR}/headers/fmt SYMBOLIC)
add_library(roost_headers INTERFACE)
target_include_directories(roost_headers SYSTEM INTERFACE ${CMAKE_BINARY_DIR}/headers)
