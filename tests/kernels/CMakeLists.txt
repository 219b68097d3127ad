# The kernels alone, without torch, so that they can be built for another machine.
cmake_minimum_required(VERSION 3.18)
project(intel_ext_kernel_check LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_subdirectory(../../csrc/cpu kernels)
add_executable(check check.cpp)
target_compile_options(check PRIVATE -O2)
target_link_libraries(check PRIVATE intel_ext_kernels)
