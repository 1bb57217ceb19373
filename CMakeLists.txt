cmake_minimum_required(VERSION 3.22)
project(imbrex VERSION 0.1.0 LANGUAGES CXX)

option(IMBREX_PYTHON "Build the Python extension" OFF)
option(IMBREX_CUDA "Build the CUDA target, if a toolkit is found" ON)
option(IMBREX_SIMULATORS "Build the targets that run on simulators, and `checked`, which Python always has" OFF)
option(IMBREX_SUNWAY "Build only a static library for Sunway, or for its simulator, and the example" OFF)
option(IMBREX_TESTS "Build the C++ tests" OFF)
option(IMBREX_BENCHMARKS "Build the C++ benchmarks" OFF)
option(IMBREX_PROBES "Build the programs that compare a GPU's instructions with the simulator's" OFF)
set(IMBREX_CUTLASS "" CACHE PATH "CUTLASS's include folder, for the test of the simulator's layouts")
option(IMBREX_SANITIZE_THREADS "Build with ThreadSanitizer" OFF)
option(IMBREX_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(MSVC)
  message(FATAL_ERROR "imbrex is GNU C++, so it needs GCC or Clang. On Windows, use --toolchain cmake/zig.cmake")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib) # the library looks for targets beside itself
if(WIN32)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}) # A DLL counts as a program.
  add_compile_definitions(NOMINMAX)
endif()
if(APPLE)
  set(CMAKE_INSTALL_RPATH @loader_path)
else()
  set(CMAKE_INSTALL_RPATH $ORIGIN)
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

if(IMBREX_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
elseif(IMBREX_SANITIZE_THREADS)
  add_compile_options(-fsanitize=thread)
  add_link_options(-fsanitize=thread)
  set(IMBREX_SANITIZE ON) # for the choice of targets and tests below
endif()

add_library(imbrex_headers INTERFACE)
target_include_directories(imbrex_headers INTERFACE include src)
# Only an explicit fma() fuses, so that a value has the same bits in a loop's body and in its tail.
target_compile_options(imbrex_headers INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-math-errno>" $<$<COMPILE_LANGUAGE:CUDA>:-fmad=false>)

# A row's expression is a large struct. Unless GCC takes it apart, it is copied through memory for each row.
set(kernel_options $<$<CXX_COMPILER_ID:GNU>:--param=sra-max-scalarization-size-Ospeed=4096>)

file(GLOB operator_sources CONFIGURE_DEPENDS src/ops/*.cpp src/plan/*.cpp src/runtime/*.cpp)
file(GLOB sunway_sources src/targets/sunway/*_core*.cpp)
if(IMBREX_SUNWAY)
  include(cmake/sunway_library.cmake)
  return()
endif()

# For Python it becomes a part of the extension, since the two share containers and exceptions.
if(IMBREX_PYTHON)
  add_library(imbrex STATIC ${operator_sources})
else()
  add_library(imbrex SHARED ${operator_sources})
endif()
set_target_properties(imbrex PROPERTIES POSITION_INDEPENDENT_CODE ON DEFINE_SYMBOL "")
find_package(Threads REQUIRED)
target_link_libraries(imbrex PUBLIC $<BUILD_INTERFACE:imbrex_headers> PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
if(NOT APPLE AND NOT WIN32)
  # Operators call each other directly. A decoding step finds the caches cold, and would miss in the PLT for each call.
  set(direct_calls LINKER:-Bsymbolic-functions)
endif()
target_link_options(imbrex PRIVATE ${direct_calls})
include(cmake/install.cmake)

# What follows JIT are the flags with which `imbrex.jit` compiles a kernel for it.
function(add_target name source)
  cmake_parse_arguments(PARSE_ARGV 2 target "" "" JIT)
  list(JOIN target_JIT "\n" lines)
  file(CONFIGURE OUTPUT ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/imbrex-${name}.flags CONTENT "${lines}\n")
  install(FILES ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/imbrex-${name}.flags DESTINATION ${library_folder})
  add_library(imbrex-${name} MODULE ${source})
  set_target_properties(imbrex-${name} PROPERTIES PREFIX "" SUFFIX .so)
  target_link_libraries(imbrex-${name} PRIVATE imbrex_headers)
  if(NOT APPLE AND NOT WIN32)
    target_link_options(imbrex-${name} PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/target.map)
  endif()
  install(TARGETS imbrex-${name} LIBRARY DESTINATION ${library_folder})
endfunction()

function(add_cpu_target name)
  add_target(${name} src/targets/cpu.cpp JIT -O2 ${ARGN})
  target_sources(imbrex-${name} PRIVATE src/targets/dots/choose.cpp)
  if(ZIG_TARGET) # Zig takes a dash in a CPU's name for a minus.
    list(TRANSFORM ARGN REPLACE skylake-avx512 skylake_avx512)
  endif()
  target_compile_options(imbrex-${name} PRIVATE ${kernel_options} ${ARGN})
  set(cpu_targets ${cpu_targets} ${name} PARENT_SCOPE)
  set(${name}_flags ${ARGN} PARENT_SCOPE)
endfunction()

if(NOT CMAKE_CROSSCOMPILING OR NOT IMBREX_TESTS) # emulated tests are slow, and it runs natively
  add_cpu_target(generic)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # GCC's generic tuning splits unaligned 256-bit accesses in two.
  add_cpu_target(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  if(NOT IMBREX_SANITIZE) # each takes minutes to instrument
    add_cpu_target(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mtune=skylake-avx512)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_cpu_target(neon -DIMBREX_NEON)
endif()

if(IMBREX_TESTS AND NOT IMBREX_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  add_cpu_target(wide -DIMBREX_WIDE_SHAPES -O1 -Wno-psabi) # AVX-512's shapes and units, for machines without them
endif()

if(IMBREX_SIMULATORS OR IMBREX_PYTHON)
  add_target(checked src/targets/checked.cpp JIT -O1 -DIMBREX_CHECKED)
  target_compile_options(imbrex-checked PRIVATE -O1)
endif()

if(IMBREX_CUDA)
  include(cmake/cuda.cmake)
endif()

if(IMBREX_SIMULATORS OR IMBREX_PROBES)
  add_subdirectory(sim)
endif()

if(IMBREX_PROBES)
  add_subdirectory(tests/gpu)
endif()

if(IMBREX_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS python/binding/*.cpp)
  nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS ${binding_sources})
  target_link_libraries(_native PRIVATE imbrex ${CMAKE_DL_LIBS})
  target_link_options(_native PRIVATE ${direct_calls})
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0], end='')"
    OUTPUT_VARIABLE tvm_ffi_folder) # DLPack's authors publish its header in that package
  find_path(DLPACK_INCLUDE dlpack/dlpack.h HINTS ${tvm_ffi_folder}/include NO_CACHE REQUIRED)
  target_include_directories(_native SYSTEM PRIVATE ${DLPACK_INCLUDE})
  install(TARGETS _native LIBRARY DESTINATION ${library_folder})
  if(NOT CMAKE_CROSSCOMPILING) # The stub is made by importing the module.
    nanobind_add_stub(stub MODULE _native OUTPUT _native.pyi PYTHON_PATH $<TARGET_FILE_DIR:_native> DEPENDS _native)
    install(FILES ${PROJECT_BINARY_DIR}/_native.pyi DESTINATION ${library_folder})
  endif()
endif()

add_executable(train_vit EXCLUDE_FROM_ALL examples/train_vit.cpp)
target_link_libraries(train_vit PRIVATE imbrex)

find_package(OpenMP QUIET)
if(OpenMP_FOUND)
  add_executable(own_kernel EXCLUDE_FROM_ALL examples/cpp/own_kernel.cpp)
  target_link_libraries(own_kernel PRIVATE imbrex OpenMP::OpenMP_CXX)
  target_compile_features(own_kernel PRIVATE cxx_std_20)
endif()

if(IMBREX_BENCHMARKS)
  add_subdirectory(bench)
endif()

if(IMBREX_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
