# Builds for macOS on Arm or for Windows with Zig's Clang, which brings their headers. ZIG_TARGET names the system.
if(ZIG_TARGET MATCHES macos)
  set(CMAKE_SYSTEM_NAME Darwin)
  set(CMAKE_SYSTEM_PROCESSOR arm64)
else()
  set(CMAKE_SYSTEM_NAME Windows)
  set(CMAKE_SYSTEM_PROCESSOR AMD64)
endif()
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG_TARGET)

find_program(ZIG python-zig REQUIRED)
# Zig makes no bundles, and macOS loads a shared library just as well. It takes a dash in a CPU's name for a minus.
file(WRITE ${CMAKE_BINARY_DIR}/zig-c++ "#!/bin/bash
set -- \"\${@/#-bundle/-shared}\"
exec '${ZIG}' c++ -target ${ZIG_TARGET} \"\${@/skylake-avx512/skylake_avx512}\"
")
file(CHMOD ${CMAKE_BINARY_DIR}/zig-c++ PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
set(CMAKE_CXX_COMPILER ${CMAKE_BINARY_DIR}/zig-c++)
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF) # Zig's linker writes no list of its inputs
