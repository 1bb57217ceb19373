# Everything in one static library: for the chip with sunway.cmake, and otherwise for the simulator.
list(FILTER operator_sources EXCLUDE REGEX "runtime/(free_memory|resident_weights|targets|triton.*).cpp$")
add_library(imbrex STATIC ${operator_sources} ${sunway_sources} src/targets/sunway/linked_target.cpp)
target_link_libraries(imbrex PUBLIC imbrex_headers)
target_compile_options(imbrex PRIVATE -Wno-unused-but-set-parameter) # GCC 7 overlooks a use in a fold

add_executable(train_vit examples/train_vit.cpp)
target_link_libraries(train_vit PRIVATE imbrex)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL sw_64)
  get_target_property(host_sources imbrex SOURCES)
  set_source_files_properties(${host_sources} examples/train_vit.cpp PROPERTIES COMPILE_OPTIONS "-mhost;-mieee")
  # The vendor's simd_vmas is written as a * b + c, and is one instruction only if the compiler may fuse.
  set_source_files_properties(src/targets/sunway/compute_cores.cpp PROPERTIES COMPILE_OPTIONS "-mslave;-msimd;-mieee;-ffp-contract=fast")
  target_link_options(imbrex PUBLIC -mhybrid)
else()
  file(GLOB simulator_sources sim/fibre.cpp sim/sunway/*.cpp)
  target_sources(imbrex PRIVATE ${simulator_sources})
  target_include_directories(imbrex PRIVATE . sim/sunway/include)
endif()
