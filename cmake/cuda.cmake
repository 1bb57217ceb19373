# The CUDA target, for the GPUs of this machine. Without one it is built as PTX, which any driver can finish.
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "No CUDA toolkit was found, so imbrex is built without its CUDA target")
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE listing ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]\n" capabilities "${listing}")
  list(TRANSFORM capabilities REPLACE "[.\n]" "")
  list(FILTER capabilities EXCLUDE REGEX "^[0-6][0-9]$")
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE known)
  if(NOT known MATCHES compute_70) # CUDA 13 has dropped Volta
    list(FILTER capabilities EXCLUDE REGEX "^7[0-4]$")
  endif()
  list(REMOVE_DUPLICATES capabilities)
  list(TRANSFORM capabilities REPLACE "^(90|100)$" "\\1a") # with the instructions that only these chips have
  if(NOT capabilities)
    set(capabilities 75-virtual 80-virtual)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${capabilities})
endif()

enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(STATUS "CUDA ${CMAKE_CUDA_COMPILER_VERSION} is older than 12, so imbrex is built without its CUDA target")
  return()
endif()

# The runtime is linked statically, so the module loads beside any PyTorch.
file(GLOB cuda_sources CONFIGURE_DEPENDS src/targets/cuda/*.cu)
add_target(cuda "${cuda_sources}")
set_target_properties(imbrex-cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
target_compile_options(imbrex-cuda PRIVATE --threads=0 ${IMBREX_CUDA_OPTIONS})
