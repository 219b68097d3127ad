# Defines intel_ext::libtorch over the torch in INTEL_EXT_TORCH_DIR: a pip package or a libtorch folder.
#
# find_package(Torch) is not used, since with torch's CUDA build it fails unless a full CUDA toolkit
# is installed.

if(NOT TARGET intel_ext::libtorch)
  if(NOT EXISTS "${INTEL_EXT_TORCH_DIR}/lib/libtorch_cpu.so")
    message(FATAL_ERROR "intel_ext found no lib/libtorch_cpu.so in '${INTEL_EXT_TORCH_DIR}'. "
                        "Set INTEL_EXT_TORCH_DIR to torch's package folder or to a libtorch folder.")
  endif()
  add_library(intel_ext::libtorch INTERFACE IMPORTED)
  set_target_properties(intel_ext::libtorch PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES
      "${INTEL_EXT_TORCH_DIR}/include;${INTEL_EXT_TORCH_DIR}/include/torch/csrc/api/include"
    INTERFACE_LINK_LIBRARIES
      "${INTEL_EXT_TORCH_DIR}/lib/libtorch_cpu.so;${INTEL_EXT_TORCH_DIR}/lib/libc10.so"
    INTERFACE_COMPILE_FEATURES cxx_std_20)
endif()
