# One library under each vendor's names, in a folder for LD_LIBRARY_PATH.
add_library(roost-gpu-double SHARED EXCLUDE_FROM_ALL machine.cpp driver.cpp nccl.cpp)
target_include_directories(roost-gpu-double PRIVATE ../../include)
target_link_libraries(roost-gpu-double PRIVATE roost_internals Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(roost-gpu-double PROPERTIES UNITY_BUILD ON CXX_VISIBILITY_PRESET default)
foreach(name cuda/libcuda.so.1 cuda/libnccl.so.2 rocm/libamdhip64.so.7 rocm/librccl.so.1)
  get_filename_component(folder ${CMAKE_CURRENT_BINARY_DIR}/${name} DIRECTORY)
  file(MAKE_DIRECTORY ${folder})
  file(CREATE_LINK ../libroost-gpu-double.so ${CMAKE_CURRENT_BINARY_DIR}/${name} SYMBOLIC)
endforeach()

find_library(ROOST_VERBS_LIBRARY ibverbs)
if(ROOST_VERBS_HEADERS AND ROOST_VERBS_LIBRARY)
  add_library(roost-verbs-double SHARED EXCLUDE_FROM_ALL verbs.cpp)
  target_link_libraries(roost-verbs-double PRIVATE -Wl,--no-as-needed ${ROOST_VERBS_LIBRARY})
  set_target_properties(roost-verbs-double PROPERTIES CXX_VISIBILITY_PRESET default
    OUTPUT_NAME ibverbs-d0b1e000)  # As a wheel would name its copy.
endif()

# Built against the torch that is installed by then, which need not be when this is configured.
if(ROOST_PYTHON)
  set(torch ${Python_SITEARCH}/torch)
  add_library(torch-double MODULE EXCLUDE_FROM_ALL torch_backend.cpp)
  target_include_directories(torch-double SYSTEM PRIVATE ${torch}/include)
  target_include_directories(torch-double PRIVATE ../../src)
  target_compile_options(torch-double PRIVATE -O0)
  target_link_directories(torch-double PRIVATE ${torch}/lib)
  target_link_libraries(torch-double PRIVATE c10 torch_cpu)
  set_target_properties(torch-double PROPERTIES CXX_VISIBILITY_PRESET default
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/cuda)
endif()
