add_executable(probe_simulated probe.cpp)
target_link_libraries(probe_simulated PRIVATE cuda_simulator)

if(TARGET imbrex-cuda)
  add_executable(probe probe.cu)
  set_target_properties(probe PROPERTIES CUDA_STANDARD 17)
  target_link_libraries(probe PRIVATE imbrex_headers)
endif()
