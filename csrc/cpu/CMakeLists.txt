# The kernels: kernels/ once for each instruction set, the rest once. Nothing here needs torch.

add_library(intel_ext_kernels STATIC isa.cpp runtime.cpp detection.cpp)
# Whether a sample lies inside an image must not depend on FMA.
set_source_files_properties(detection.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
target_include_directories(intel_ext_kernels PUBLIC ..)

file(GLOB_RECURSE target_sources CONFIGURE_DEPENDS kernels/*.cpp)

function(add_kernel_target name)
  add_library(kernels_${name} OBJECT ${target_sources})
  target_include_directories(kernels_${name} PRIVATE ..)
  target_compile_definitions(kernels_${name} PRIVATE INTEL_EXT_TARGET=${name})
  # The vectors are written by hand; the compiler's own only add code to short loops.
  target_compile_options(kernels_${name} PRIVATE
    -O3 -fno-tree-vectorize -ffp-contract=fast -fno-math-errno -Wno-psabi ${ARGN})
  if(INTEL_EXT_SANITIZE)
    intel_ext_sanitize_kernels(kernels_${name} ${ARGN})
  endif()
  target_sources(intel_ext_kernels PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

add_kernel_target(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernel_target(avx2 ${avx2})
  add_kernel_target(avx512 ${avx512})
  add_kernel_target(avx512_bf16 ${avx512} -mavx512bf16)
  if(INTEL_EXT_DEVELOP OR INTEL_EXT_SANITIZE)
    add_kernel_target(wide ${avx2} -DINTEL_EXT_WIDE -O1)
    target_compile_definitions(intel_ext_kernels PRIVATE INTEL_EXT_WIDE_TARGET)
  endif()
endif()
