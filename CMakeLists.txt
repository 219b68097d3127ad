# Builds libintel-ext-pt-cpu.so, which needs only libtorch, and on request the Python module.
cmake_minimum_required(VERSION 3.18)
project(intel_ext LANGUAGES CXX)

set(INTEL_EXT_TORCH_DIR "" CACHE PATH "torch's package or a libtorch folder, if not in CMAKE_PREFIX_PATH")
option(INTEL_EXT_PYTHON "Build the Python module" OFF)
option(INTEL_EXT_DEVELOP "Add the test-only 'wide' target and treat warnings as errors" OFF)
option(INTEL_EXT_UNITY "Compile a folder at a time: faster at first, slower after an edit" ON)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "intel_ext runs on Linux only, and this is ${CMAKE_SYSTEM_NAME}.")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# GCC 12 reports its own AVX-512 headers as reading uninitialized values.
add_compile_options(-Wall -Wextra "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
# A call's arguments fill nested structs in order, without inner braces.
add_compile_options($<$<CXX_COMPILER_ID:Clang>:-Wno-missing-braces>)
# Clang 18 changed the mangling of templates, such as const_data_ptr, that torch 2.11 exports.
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 18)
  add_compile_options(-fclang-abi-compat=17)
endif()
if(INTEL_EXT_DEVELOP)
  add_compile_options(-Werror)
endif()

include(cmake/Sanitizers.cmake)
include(cmake/LibTorch.cmake)
intel_ext_import_libtorch(${CMAKE_PREFIX_PATH})
if(CMAKE_INSTALL_PREFIX_INITIALIZED_TO_DEFAULT)
  set(CMAKE_INSTALL_PREFIX "${INTEL_EXT_TORCH_DIR}" CACHE PATH "Where to install" FORCE)
endif()
add_subdirectory(csrc/cpu)

file(GLOB op_sources CONFIGURE_DEPENDS csrc/runtime/*.cpp csrc/ops/*.cpp csrc/ops/*/*.cpp
     csrc/overrides/*.cpp csrc/program/*.cpp csrc/jit/*.cpp csrc/api.cpp)
add_library(intel_ext_pt_cpu SHARED ${op_sources})
set_target_properties(intel_ext_pt_cpu PROPERTIES OUTPUT_NAME intel-ext-pt-cpu)
target_link_libraries(intel_ext_pt_cpu PRIVATE intel_ext_kernels PUBLIC intel_ext::libtorch)
target_include_directories(intel_ext_pt_cpu PUBLIC csrc csrc/include)
target_compile_definitions(intel_ext_pt_cpu PUBLIC AT_PER_OPERATOR_HEADERS)
# Parsing torch's headers is most of the build's time.
target_precompile_headers(intel_ext_pt_cpu PRIVATE <ATen/core/Tensor.h>)
set_target_properties(intel_ext_pt_cpu PROPERTIES UNITY_BUILD ${INTEL_EXT_UNITY} UNITY_BUILD_MODE GROUP)
# In a folder's one file, GCC takes each source for a header.
target_compile_options(intel_ext_pt_cpu PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
foreach(source IN LISTS op_sources)
  get_filename_component(folder "${source}" DIRECTORY)
  get_filename_component(folder "${folder}" NAME)
  set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${folder})
endforeach()

# The threads must be torch's own, and its OpenMP is GCC's. See csrc/runtime/threads.cpp.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP REQUIRED)
  target_link_libraries(intel_ext_pt_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()

# `import torch` has loaded torch's libraries before ours are, wherever they are.
set_target_properties(intel_ext_pt_cpu PROPERTIES INSTALL_RPATH "$ORIGIN:$ORIGIN/../../torch/lib")
install(TARGETS intel_ext_pt_cpu LIBRARY DESTINATION lib)

intel_ext_read_torch_version(built_for_torch)
configure_file(cmake/intel_ext_pt_cpuConfig.cmake.in intel_ext_pt_cpuConfig.cmake @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/intel_ext_pt_cpuConfig.cmake" cmake/LibTorch.cmake
        DESTINATION share/cmake/intel_ext_pt_cpu)
install(FILES cmake/IPEXConfig.cmake DESTINATION share/cmake/IPEX)
install(DIRECTORY csrc/include/ DESTINATION include)

if(INTEL_EXT_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  file(GLOB python_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
  Python_add_library(_C MODULE WITH_SOABI ${python_sources} csrc/cuda/simulation.cpp)
  set_source_files_properties(csrc/cuda/simulation.cpp PROPERTIES
    SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "-ffp-contract=off;-fno-strict-aliasing")
  # pybind11 is the copy among torch's headers: the two must agree on its ABI.
  target_link_libraries(_C PRIVATE intel_ext_pt_cpu "${INTEL_EXT_TORCH_DIR}/lib/libtorch_python.so")
  target_precompile_headers(_C PRIVATE csrc/python/bindings.h)
  set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/lib" UNITY_BUILD ${INTEL_EXT_UNITY})
  install(TARGETS _C LIBRARY DESTINATION .)
endif()
