file(GLOB cuda_simulator_sources CONFIGURE_DEPENDS cuda/*.cpp)
add_library(cuda_simulator STATIC fibre.cpp ${cuda_simulator_sources})
target_include_directories(cuda_simulator PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(cuda_simulator PUBLIC imbrex_headers)

set_target_properties(cuda_simulator PROPERTIES POSITION_INDEPENDENT_CODE ON)
if(NOT IMBREX_SIMULATORS)
  return()
endif()

add_library(simulated_cuda STATIC ${PROJECT_SOURCE_DIR}/src/targets/simulated_cuda.cpp)
target_link_libraries(simulated_cuda PUBLIC cuda_simulator)
target_compile_options(simulated_cuda PRIVATE -O1) # the time goes to the simulator, and more would take minutes
set_target_properties(simulated_cuda PROPERTIES POSITION_INDEPENDENT_CODE ON)

foreach(architecture 75 80)
  add_target(sim-sm${architecture} ${PROJECT_SOURCE_DIR}/src/targets/simulated_gpu.cpp)
  target_link_libraries(imbrex-sim-sm${architecture} PRIVATE simulated_cuda)
  target_compile_definitions(imbrex-sim-sm${architecture} PRIVATE IMBREX_ARCHITECTURE=${architecture})
endforeach()

add_subdirectory(sunway)
add_target(sim-sunway "${sunway_sources}")
target_link_libraries(imbrex-sim-sunway PRIVATE sunway_simulator)
