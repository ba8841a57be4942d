cmake_minimum_required(VERSION 3.26)
project(counters LANGUAGES CXX)

find_package(roost REQUIRED)

add_executable(counters counters.cpp)
target_link_libraries(counters PRIVATE roost::roost)
