# Installs the C++ API, for find_package(roost). The wheel does without.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/roost)
install(TARGETS roost_runtime EXPORT roost COMPONENT cpp)
install(DIRECTORY include/roost TYPE INCLUDE COMPONENT cpp)
install(EXPORT roost NAMESPACE roost:: FILE roost-targets.cmake DESTINATION ${package_dir}
  COMPONENT cpp)

file(CONFIGURE OUTPUT roost-config.cmake @ONLY CONTENT [[
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include("${CMAKE_CURRENT_LIST_DIR}/roost-targets.cmake")
]])
write_basic_package_version_file(roost-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_BINARY_DIR}/roost-config.cmake ${CMAKE_BINARY_DIR}/roost-config-version.cmake
  DESTINATION ${package_dir} COMPONENT cpp)
