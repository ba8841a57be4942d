cmake_minimum_required(VERSION 3.26)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(roost VERSION ${version} LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Roost runs on Linux only.")
endif()

if(SKBUILD)
  set(is_for_pip ON)
endif()
option(ROOST_PYTHON "Build the Python extension" ${is_for_pip})
option(ROOST_TESTS "Build the C++ tests and the simulation" OFF)
option(ROOST_ONE_UNIT "Compile all layers together, which is the least work for one core" OFF)
set(ROOST_SANITIZE "" CACHE STRING "Sanitizers, as given to -fsanitize=")

if(NOT CMAKE_BUILD_TYPE AND NOT ROOST_SANITIZE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

# Nothing that is compiled depends on where the checkout is, so ccache serves any other, and pip's.
add_compile_options(-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/= -fmacro-prefix-map=../../=)
find_program(ccache_program ccache)
if(ccache_program AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER
    env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1 ${ccache_program})
endif()

if(ROOST_SANITIZE)
  # The level at which building and running the tests take the least time together.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND ROOST_SANITIZE MATCHES "address")
    add_compile_options(-Og)
  else()
    add_compile_options(-O1)
  endif()
  add_compile_options(-g1 -fsanitize=${ROOST_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer
                      $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)  # It would warn of Asio's fences.
  add_link_options(-fsanitize=${ROOST_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(Python 3.10 COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
include(cmake/headers.cmake)

# What Roost's own code is built with, and its users' code is not.
add_library(roost_internals INTERFACE)
target_include_directories(roost_internals INTERFACE src)
target_link_libraries(roost_internals INTERFACE roost_headers)
target_compile_options(roost_internals INTERFACE
  -Wall -Wextra -Wconversion -Wshadow -Wno-missing-field-initializers)

file(GLOB_RECURSE runtime_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER runtime_sources EXCLUDE REGEX "/src/(bindings/[^/]*|host/main.cpp)$")
add_library(roost_runtime STATIC ${runtime_sources})
set_target_properties(roost_runtime PROPERTIES OUTPUT_NAME roost EXPORT_NAME roost)
target_include_directories(roost_runtime PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(roost_runtime PUBLIC cxx_std_20)
target_link_libraries(roost_runtime PUBLIC $<BUILD_INTERFACE:roost_internals> Threads::Threads)
target_compile_options(roost_runtime PRIVATE -fopenmp-simd)
target_link_libraries(roost_runtime PRIVATE ${CMAKE_DL_LIBS})
include(cmake/package.cmake)

# The library itself is loaded at run time, where there is one.
find_path(ROOST_VERBS_HEADERS infiniband/verbs.h)
if(ROOST_VERBS_HEADERS)
  file(GLOB verbs_sources src/rdma/verbs_*.cpp)
  # Last, since a compiler with a C library of its own, as conda's, must not find the system's.
  set_source_files_properties(${verbs_sources} PROPERTIES
    COMPILE_DEFINITIONS ROOST_VERBS COMPILE_OPTIONS -idirafter${ROOST_VERBS_HEADERS})
endif()

# Each layer, with its subfolders, is compiled as one unit, which more than halves the time that a
# build takes. The two files that hold Asio and fmt stay apart.
set_target_properties(roost_runtime PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
list(FILTER runtime_sources EXCLUDE REGEX "/(event_loop|text).cpp$")
foreach(source ${runtime_sources})
  string(REGEX REPLACE "^.*/src/([a-z]+)/.*$" "\\1" layer ${source})
  if(ROOST_ONE_UNIT)
    set(layer all)
  endif()
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${layer})
endforeach()

add_executable(roost-host src/host/main.cpp)
target_link_libraries(roost-host PRIVATE roost_runtime)

if(ROOST_PYTHON)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_cmake OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  # A path that stays the same, as in headers.cmake. Nanobind would see through a link.
  cmake_path(GET nanobind_cmake PARENT_PATH nanobind_folder)
  file(COPY ${nanobind_folder} DESTINATION ${CMAKE_BINARY_DIR} PATTERN __pycache__ EXCLUDE)
  unset(nanobind_DIR CACHE)
  find_package(nanobind CONFIG REQUIRED PATHS ${CMAKE_BINARY_DIR}/nanobind/cmake NO_DEFAULT_PATH)
  file(GLOB binding_sources CONFIGURE_DEPENDS src/bindings/*.cpp)
  nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
  target_link_libraries(_core PRIVATE roost_runtime)
  target_compile_definitions(_core PRIVATE ROOST_VERSION="${PROJECT_VERSION}")
  set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  nanobind_add_stub(stub MODULE _core OUTPUT _core.pyi PYTHON_PATH $<TARGET_FILE_DIR:_core>
    DEPENDS _core)
  install(TARGETS _core roost-host DESTINATION roost COMPONENT python)
  install(FILES ${CMAKE_BINARY_DIR}/_core.pyi DESTINATION roost COMPONENT python)
endif()

if(ROOST_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
