if(NOT CMAKE_CROSSCOMPILING)
  find_package(GTest QUIET)
endif()
if(NOT GTest_FOUND)
  include(FetchContent)
  if(EXISTS /usr/src/googletest) # Debian's copy of the source
    set(FETCHCONTENT_SOURCE_DIR_GOOGLETEST /usr/src/googletest)
  endif()
  set(BUILD_GMOCK OFF CACHE BOOL "")
  set(INSTALL_GTEST OFF CACHE BOOL "")
  FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest GIT_TAG v1.15.2 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(googletest)
endif()

# The operators, through the public interface: one program, run on each target.
file(GLOB operator_tests CONFIGURE_DEPENDS ops/*.cpp)
add_executable(ops_test ${operator_tests})
target_link_libraries(ops_test PRIVATE imbrex GTest::gtest Threads::Threads)

function(add_triton_test target header)
  add_executable(triton_test_${target} triton_test.cpp)
  target_compile_definitions(triton_test_${target} PRIVATE IMBREX_TRITON_TARGET="targets/${header}")
  target_link_libraries(triton_test_${target} PRIVATE imbrex GTest::gtest_main ${ARGN})
  add_test(NAME triton.${target} COMMAND triton_test_${target})
endfunction()
add_triton_test(cpu triton_cpu.h)
add_triton_test(checked triton_checked.h)

# The library must load, and choose `generic`, on a processor without AVX.
find_program(QEMU_X86 qemu-x86_64)
if(QEMU_X86 AND avx2 IN_LIST cpu_targets AND NOT IMBREX_SANITIZE)
  add_test(NAME ops.without_avx COMMAND ${QEMU_X86} -cpu Nehalem $<TARGET_FILE:ops_test> --gtest_filter=-*FillManyCores:*FillsManyCores:Precision.*)
  set_tests_properties(ops.without_avx PROPERTIES PASS_REGULAR_EXPRESSION "target: generic.*PASSED" FAIL_REGULAR_EXPRESSION FAILED)
endif()

if(IMBREX_CUTLASS AND TARGET imbrex-cuda)
  add_executable(cute_test sim/cute_test.cu)
  set_target_properties(cute_test PROPERTIES CUDA_STANDARD 17 CUDA_ARCHITECTURES 80-virtual)
  target_include_directories(cute_test PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(cute_test SYSTEM PRIVATE ${IMBREX_CUTLASS})
  target_link_libraries(cute_test PRIVATE imbrex_headers GTest::gtest_main)
  add_test(NAME cute COMMAND cute_test)
endif()

if(IMBREX_SIMULATORS)
  add_executable(sim_test sim/asynchronous_faults_test.cpp sim/faults_test.cpp sim/schedules_test.cpp sim/tensor_cores_test.cpp)
  target_link_libraries(sim_test PRIVATE imbrex simulated_cuda GTest::gtest_main)
  add_test(NAME sim COMMAND sim_test)
  set_tests_properties(sim PROPERTIES ENVIRONMENT IMBREX_TARGET=sim-sm90)

  add_executable(sunway_test sim/sunway_test.cpp)
  target_link_libraries(sunway_test PRIVATE sunway_simulator GTest::gtest_main)
  add_test(NAME sunway COMMAND sunway_test)
  add_triton_test(sunway sunway/triton.h sunway_simulator)

  add_test(NAME ops.sim-sunway COMMAND ops_test --gtest_filter=-*FillManyCores:*FillsManyCores:Precision.*:Halves.*)
  set_tests_properties(ops.sim-sunway PROPERTIES ENVIRONMENT IMBREX_TARGET=sim-sunway)

  set_target_properties(train_vit PROPERTIES EXCLUDE_FROM_ALL OFF)
  add_test(NAME example COMMAND train_vit)
  add_test(NAME ops.sim-sm80 COMMAND ops_test --gtest_filter=-*FillManyCores:*FillsManyCores:Precision.*)
  set_tests_properties(ops.sim-sm80 PROPERTIES ENVIRONMENT IMBREX_TARGET=sim-sm80)
endif()

# AMX's instructions trap on other processors, and Clang's scalar form of them is run in their place.
find_program(CLANGXX clang++)
if(CLANGXX AND wide IN_LIST cpu_targets AND avx512 IN_LIST cpu_targets AND CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_custom_command(OUTPUT amx_lowered.o DEPENDS amx/lowered.cpp amx/emulator.h
    COMMAND ${CLANGXX} -std=c++17 -fPIC -mamx-tile -mamx-int8 -mamx-bf16 -O0 -mllvm -enable-x86-scalar-amx=true
      -c ${CMAKE_CURRENT_SOURCE_DIR}/amx/lowered.cpp -o amx_lowered.o)
  add_library(amx_emulator STATIC amx/emulator.cpp amx_lowered.o)
  target_compile_definitions(amx_emulator INTERFACE IMBREX_EMULATES_AMX)
elseif(avx512 IN_LIST cpu_targets AND NOT CLANGXX)
  message(WARNING "AMX's micro-kernels are not emulated, since that needs clang++")
endif()

include(CheckCXXSourceRuns)
foreach(target IN LISTS cpu_targets)
  add_test(NAME ops.${target} COMMAND ops_test)
  set_tests_properties(ops.${target} PROPERTIES ENVIRONMENT IMBREX_TARGET=${target})

  # The tile layer, compiled as each target is. Such a program cannot even start on a lesser processor.
  if(target MATCHES "^avx")
    string(REPLACE avx512 avx512vl feature ${target})
    check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"${feature}\"); }" runs_${target})
    if(NOT runs_${target})
      set_tests_properties(ops.${target} PROPERTIES SKIP_RETURN_CODE 77) # elsewhere, not to load is a failure
      continue()
    endif()
  endif()
  if(NOT target STREQUAL wide)
    set(own_target ${target}) # The last one that runs here is the fastest.
  endif()
  add_executable(tile_test_${target} tile_test.cpp)
  target_link_libraries(tile_test_${target} PRIVATE imbrex_headers GTest::gtest_main)
  target_compile_options(tile_test_${target} PRIVATE ${${target}_flags})
  add_test(NAME tile.${target} COMMAND tile_test_${target})

  add_executable(micro_kernels_test_${target} byte_kernels_test.cpp dot_units_test.cpp micro_kernels_test.cpp)
  target_link_libraries(micro_kernels_test_${target} PRIVATE imbrex GTest::gtest_main)
  target_compile_options(micro_kernels_test_${target} PRIVATE ${kernel_options} ${${target}_flags})
  if(TARGET amx_emulator AND target MATCHES "avx512|wide")
    target_link_libraries(micro_kernels_test_${target} PRIVATE amx_emulator)
  endif()
  if(NOT CMAKE_CROSSCOMPILING)
    add_test(NAME micro_kernels.${target} COMMAND micro_kernels_test_${target})
  endif()
endforeach()

# One program must run on each of qemu's processors, and use what that one has.
if(CMAKE_CROSSCOMPILING AND neon IN_LIST cpu_targets)
  set(processors cortex-a53 neoverse-n1 max)
  set(their_flags "asimd" "asimd asimddp" "asimd asimddp i8mm bf16")
  foreach(processor flags IN ZIP_LISTS processors their_flags)
    add_test(NAME micro_kernels.${processor} COMMAND micro_kernels_test_neon)
    set_tests_properties(micro_kernels.${processor} PROPERTIES ENVIRONMENT "QEMU_CPU=${processor};IMBREX_TEST_CPU_FLAGS=${flags}")
  endforeach()
endif()

# `make test` runs the tests of this machine's own target, and `make test-all` adds the others.
get_directory_property(slow_tests TESTS)
list(REMOVE_ITEM slow_tests ops.${own_target} tile.${own_target} micro_kernels.${own_target} triton.cpu)
set_tests_properties(${slow_tests} PROPERTIES LABELS slow)
