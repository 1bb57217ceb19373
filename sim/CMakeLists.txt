# A simulator is shared, so that a target and users' kernels run on the same device.
function(add_simulator name)
  add_library(${name} SHARED ${PROJECT_SOURCE_DIR}/sim/fibre.cpp ${ARGN})
  set_target_properties(${name} PROPERTIES OUTPUT_NAME imbrex-${name} CXX_VISIBILITY_PRESET default)
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_compile_options(${name} PRIVATE -fno-semantic-interposition)
  target_link_options(${name} PRIVATE LINKER:-Bsymbolic-functions)
  target_link_libraries(${name} PUBLIC imbrex_headers)
  install(TARGETS ${name} LIBRARY DESTINATION ${library_folder})
endfunction()

file(GLOB_RECURSE cuda_simulator_sources CONFIGURE_DEPENDS cuda/*.cpp)
add_simulator(cuda_simulator ${cuda_simulator_sources})
if(NOT IMBREX_SIMULATORS)
  return()
endif()

add_library(simulated_cuda STATIC ${PROJECT_SOURCE_DIR}/src/targets/simulated_cuda.cpp)
target_link_libraries(simulated_cuda PUBLIC cuda_simulator)
target_compile_options(simulated_cuda PRIVATE -O1) # the time goes to the simulator, and more would take minutes
set_target_properties(simulated_cuda PROPERTIES POSITION_INDEPENDENT_CODE ON)

foreach(architecture 70 75 80 90 100)
  add_target(sim-sm${architecture} ${PROJECT_SOURCE_DIR}/src/targets/simulated_gpu.cpp
    JIT -O0 -DIMBREX_SCHEDULES=<targets/simulated_schedules.h> -limbrex-cuda_simulator)
  target_link_libraries(imbrex-sim-sm${architecture} PRIVATE simulated_cuda)
  target_compile_definitions(imbrex-sim-sm${architecture} PRIVATE IMBREX_ARCHITECTURE=${architecture})
endforeach()

file(GLOB sunway_simulator_sources CONFIGURE_DEPENDS sunway/*.cpp)
add_simulator(sunway_simulator ${sunway_simulator_sources})
target_include_directories(sunway_simulator PUBLIC sunway/include)
add_target(sim-sunway "${sunway_sources}"
  JIT -O1 -Wno-psabi -DIMBREX_SCHEDULES=<targets/sunway/one_kernel.h> -Iimbrex/include/sim/sunway/include -limbrex-sunway_simulator)
target_link_libraries(imbrex-sim-sunway PRIVATE sunway_simulator)
