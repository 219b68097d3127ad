# Answers to find_package(IPEX), for projects written for Intel's Extension for PyTorch.

include("${CMAKE_CURRENT_LIST_DIR}/../intel_ext_pt_cpu/intel_ext_pt_cpuConfig.cmake")
set(TORCH_IPEX_LIBRARIES ${TORCH_LIBRARIES})
