# Imports libtorch, from a pip package or a libtorch folder, as the target intel_ext::libtorch.
#
# find_package(Torch) is not used, since with torch's CUDA build it fails unless a full CUDA toolkit
# is installed.

# Takes the first torch in INTEL_EXT_TORCH_DIR or the folders given, and sets that variable to it.
# A folder may also be torch's share/cmake, which is what torch.utils.cmake_prefix_path is.
function(intel_ext_import_libtorch)
  set(folders ${ARGN})
  if(INTEL_EXT_TORCH_DIR)
    set(folders "${INTEL_EXT_TORCH_DIR}")
  endif()
  set(root "")
  foreach(folder IN LISTS folders)
    foreach(candidate "${folder}" "${folder}/../..")
      if(NOT root AND EXISTS "${candidate}/lib/libtorch_cpu.so")
        get_filename_component(root "${candidate}" ABSOLUTE)
      endif()
    endforeach()
  endforeach()
  if(NOT root)
    message(FATAL_ERROR "intel_ext found no lib/libtorch_cpu.so in any of '${folders}'. Add torch's "
                        "package folder or a libtorch folder to CMAKE_PREFIX_PATH.")
  endif()
  # conda's package links to libraries in the environment's prefix, where the headers are too.
  if(NOT EXISTS "${root}/include/ATen")
    get_filename_component(library "${root}/lib/libtorch_cpu.so" REALPATH)
    get_filename_component(root "${library}/../.." ABSOLUTE)
  endif()
  set(INTEL_EXT_TORCH_DIR "${root}" PARENT_SCOPE)

  if(NOT TARGET intel_ext::libtorch)
    add_library(intel_ext::libtorch INTERFACE IMPORTED)
    set_target_properties(intel_ext::libtorch PROPERTIES
      INTERFACE_INCLUDE_DIRECTORIES "${root}/include;${root}/include/torch/csrc/api/include"
      INTERFACE_LINK_LIBRARIES "${root}/lib/libtorch_cpu.so;${root}/lib/libc10.so"
      # Torch's headers need it. As a feature it also lifts a consumer's lower CXX_STANDARD.
      INTERFACE_COMPILE_FEATURES cxx_std_20)
  endif()
endfunction()

function(intel_ext_read_torch_version result)
  file(STRINGS "${INTEL_EXT_TORCH_DIR}/include/torch/headeronly/version.h" lines
       REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
  string(REGEX REPLACE "#define TORCH_VERSION_[A-Z]+ " "" numbers "${lines}")
  string(REPLACE ";" "." version "${numbers}")
  set(${result} "${version}" PARENT_SCOPE)
endfunction()
