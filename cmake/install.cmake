# The library finds its targets beside itself, and `imbrex.jit` finds the headers there too.
if(IMBREX_PYTHON)
  set(library_folder imbrex)
  foreach(folder include/imbrex src/jit src/targets sim)
    install(DIRECTORY ${folder} DESTINATION imbrex/include FILES_MATCHING PATTERN *.h PATTERN *.cuh)
  endforeach()
  return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(library_folder ${CMAKE_INSTALL_LIBDIR})
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/imbrex)

# What a user's own kernels need.
target_compile_features(imbrex PUBLIC cxx_std_17)
target_compile_options(imbrex INTERFACE
  "$<INSTALL_INTERFACE:$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno>>"
  $<INSTALL_INTERFACE:$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false>>)

install(TARGETS imbrex EXPORT imbrex LIBRARY DESTINATION ${library_folder} RUNTIME DESTINATION ${library_folder}
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/imbrex TYPE INCLUDE)
install(EXPORT imbrex NAMESPACE imbrex:: FILE imbrex-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(imbrex-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/imbrex-config-version.cmake DESTINATION ${package_folder})
