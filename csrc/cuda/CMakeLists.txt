# Builds libintel-ext-pt-cuda.so. It is a project of its own, so that it may fail alone.
cmake_minimum_required(VERSION 3.25)
project(intel_ext_cuda LANGUAGES CXX CUDA)

set(INTEL_EXT_TORCH_DIR "" CACHE PATH "torch's package or a libtorch folder, built for CUDA")
set(INTEL_EXT_CORE "" CACHE FILEPATH "libintel-ext-pt-cpu.so")
option(INTEL_EXT_DEVELOP "Treat warnings as errors" OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

include(../../cmake/LibTorch.cmake)
intel_ext_import_libtorch()

add_library(intel_ext_pt_cuda SHARED library.cpp launch.cu)
set_target_properties(intel_ext_pt_cuda PROPERTIES
  OUTPUT_NAME intel-ext-pt-cuda CUDA_STANDARD 20 CXX_VISIBILITY_PRESET hidden
  CUDA_VISIBILITY_PRESET hidden BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH "$ORIGIN:$ORIGIN/../../torch/lib")
target_include_directories(intel_ext_pt_cuda PRIVATE .. ../include)
target_include_directories(intel_ext_pt_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(intel_ext_pt_cuda PRIVATE
  "${INTEL_EXT_CORE}" intel_ext::libtorch "${INTEL_EXT_TORCH_DIR}/lib/libc10_cuda.so")
# Without FMA, boxes round as they do on the CPU. The other kernels wait on memory anyway.
target_compile_options(intel_ext_pt_cuda PRIVATE -O2 "$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false>")
if(INTEL_EXT_DEVELOP)
  # A stack frame or a spill is an error too.
  target_compile_options(intel_ext_pt_cuda PRIVATE
    "$<IF:$<COMPILE_LANGUAGE:CUDA>,-Werror=all-warnings;-Xptxas=--warn-on-local-memory-usage$<COMMA>--warn-on-spills$<COMMA>--warning-as-error,-Wall;-Wextra;-Werror>")
endif()
install(TARGETS intel_ext_pt_cuda LIBRARY DESTINATION lib)
