# These are not under test, and would take long to compile or to run under a sanitizer.
add_library(roost-unit-tools STATIC EXCLUDE_FROM_ALL unit/tools/boost_test.cpp unit/tools/tree_sum.cpp)
target_link_libraries(roost-unit-tools PRIVATE roost_internals)
target_include_directories(roost-unit-tools PRIVATE ../include)
target_compile_options(roost-unit-tools PRIVATE -O2 -fno-sanitize=all)
set_source_files_properties(unit/tools/boost_test.cpp PROPERTIES COMPILE_OPTIONS -O0)

file(GLOB unit_sources CONFIGURE_DEPENDS unit/*.cpp)
add_executable(roost-unit EXCLUDE_FROM_ALL ${unit_sources})
# The linker keeps the first copy of a template, which must be one that the sanitizer watches.
target_link_libraries(roost-unit PRIVATE roost_runtime roost-unit-tools)
target_compile_options(roost-unit PRIVATE -O0)  # It takes longer to compile than to run.
# Most of that time is for the headers. Each file has a namespace of its own.
set_target_properties(roost-unit PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 9)
if(ROOST_ONE_UNIT)
  set_target_properties(roost-unit PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
endif()

add_executable(roost-echo EXCLUDE_FROM_ALL unit/programs/echo.cpp)
target_link_libraries(roost-echo PRIVATE roost_runtime)
add_executable(roost-owner EXCLUDE_FROM_ALL unit/programs/owner.cpp)
target_link_libraries(roost-owner PRIVATE roost_runtime)

file(GLOB sim_sources CONFIGURE_DEPENDS sim/*.cpp)
add_executable(roost-sim EXCLUDE_FROM_ALL ${sim_sources})
target_link_libraries(roost-sim PRIVATE roost_runtime)
set_target_properties(roost-sim PROPERTIES UNITY_BUILD ON)

file(GLOB recovery_sim_sources CONFIGURE_DEPENDS sim/recovery/*.cpp)
add_executable(roost-recovery-sim EXCLUDE_FROM_ALL ${recovery_sim_sources})
target_link_libraries(roost-recovery-sim PRIVATE roost_runtime)
set_target_properties(roost-recovery-sim PROPERTIES UNITY_BUILD ON)

add_executable(roost-latency EXCLUDE_FROM_ALL ../bench/native/latency.cpp)
add_executable(roost-lighthouse-bench EXCLUDE_FROM_ALL ../bench/native/lighthouse.cpp)
target_link_libraries(roost-lighthouse-bench PRIVATE roost_runtime)
add_executable(roost-add-bench EXCLUDE_FROM_ALL ../bench/native/add.cpp)
target_link_libraries(roost-add-bench PRIVATE roost_runtime)
add_executable(roost-example EXCLUDE_FROM_ALL ../examples/cpp/counters.cpp)
target_link_libraries(roost-latency PRIVATE roost_runtime)
target_link_libraries(roost-example PRIVATE roost_runtime)

add_executable(roost-scale-sim EXCLUDE_FROM_ALL sim/scale/main.cpp)
target_link_libraries(roost-scale-sim PRIVATE roost_runtime)
target_include_directories(roost-lighthouse-bench PRIVATE sim/scale)
add_test(NAME scale_simulation COMMAND roost-scale-sim)

# libFuzzer comes with Clang and has the main(). Other compilers only know the file, for clang-tidy.
add_executable(roost-fuzz EXCLUDE_FROM_ALL fuzz/wire.cpp)
target_include_directories(roost-fuzz PRIVATE ../include)
target_link_libraries(roost-fuzz PRIVATE roost_internals)
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  foreach(source actor/packets net/frame net/protocol/handshake net/shared_memory net/event_loop base/bytes
                 base/error base/fd base/hash base/log base/random base/buffer_pool base/text)
    target_sources(roost-fuzz PRIVATE ../src/${source}.cpp)
  endforeach()
  target_compile_options(roost-fuzz PRIVATE -fsanitize=fuzzer)
  target_link_options(roost-fuzz PRIVATE -fsanitize=fuzzer)
endif()

add_subdirectory(doubles)
add_custom_target(roost-tests
  DEPENDS roost-unit roost-echo roost-owner roost-sim roost-recovery-sim roost-scale-sim roost-host
  roost-gpu-double)
if(TARGET roost-verbs-double)
  add_dependencies(roost-tests roost-verbs-double)
endif()

# Each file NAME_test.cpp holds the suite NAME_test.
list(FILTER unit_sources INCLUDE REGEX "_test.cpp$")
list(FILTER unit_sources EXCLUDE REGEX "/gpu_[a-z_]+.cpp$")
foreach(source ${unit_sources})
  get_filename_component(suite ${source} NAME_WE)
  add_test(NAME ${suite} COMMAND roost-unit --run_test=${suite} --catch_system_errors=no)
  set_tests_properties(${suite} PROPERTIES TIMEOUT 300)
endforeach()
# These run again on a GPU, where ROOST_TEST_GPUS says that there is one.
foreach(platform cuda rocm)
  foreach(suite device_test gpu_collective_test rdma_test replica_test)
    add_test(NAME ${suite}/${platform}
      COMMAND roost-unit --run_test=${suite} --catch_system_errors=no)
    set_tests_properties(${suite}/${platform} PROPERTIES TIMEOUT 300 ENVIRONMENT
      "ROOST_TEST_GPUS=1;GPU_PLATFORM=${platform};LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}/doubles/${platform}")
  endforeach()
endforeach()
add_test(NAME simulation COMMAND roost-sim)
add_test(NAME recovery_simulation COMMAND roost-recovery-sim)
set_tests_properties(simulation recovery_simulation PROPERTIES TIMEOUT 900)
