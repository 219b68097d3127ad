# A consumer written for Intel's extension and an older CMake.
cmake_minimum_required(VERSION 3.0)
project(consumer)

find_package(${PACKAGE} REQUIRED)

add_executable(classify ../../examples/cpp/classify.cpp)
add_executable(probe probe.cpp)
foreach(program classify probe)
  target_link_libraries(${program} "${TORCH_LIBRARIES}" ${CMAKE_DL_LIBS})
  set_property(TARGET ${program} PROPERTY CXX_STANDARD 14)
endforeach()
