# The build that the tests run under AddressSanitizer and UBSan, in which any report is fatal.

option(INTEL_EXT_SANITIZE "Build for this machine alone, with AddressSanitizer and UBSan" OFF)
if(NOT INTEL_EXT_SANITIZE)
  return()
endif()

# vptr's check needs the type information of classes that libtorch does not export.
set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize=vptr)
add_compile_options(${sanitizers} -fno-sanitize-recover=all -fno-omit-frame-pointer -Og -g1)
add_compile_definitions(INTEL_EXT_SANITIZE _GLIBCXX_ASSERTIONS)
add_link_options(${sanitizers})

execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -march=native -dM -E -x c++ /dev/null
                OUTPUT_VARIABLE macros_of_this_cpu)

# Takes a library of kernels and its flags. If this CPU lacks one of their instruction sets, the
# target can never be selected, and an empty table saves compiling it.
function(intel_ext_sanitize_kernels library)
  # Again, after their -O3. Without SHELL: CMake would drop it as a duplicate.
  target_compile_options(${library} PRIVATE SHELL:-Og)
  # Instrumenting each inlined copy of a function would double the time to compile.
  target_compile_definitions(${library} PRIVATE always_inline=)
  set(flags ${ARGN})
  list(FILTER flags INCLUDE REGEX "^-m(avx|fma|f16c)")
  foreach(flag IN LISTS flags)
    string(REGEX REPLACE "^-m" "" feature "${flag}")
    string(TOUPPER "__${feature}__" macro)
    if(macros_of_this_cpu AND NOT macros_of_this_cpu MATCHES "${macro}")
      file(CONFIGURE OUTPUT empty_table.cpp CONTENT [[
#include "cpu/table.h"
namespace intel_ext::cpu::INTEL_EXT_TARGET { extern const Kernels kKernels = {}; }
]])
      set_target_properties(${library} PROPERTIES SOURCES "${CMAKE_CURRENT_BINARY_DIR}/empty_table.cpp")
    endif()
  endforeach()
endfunction()
