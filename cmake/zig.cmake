# Builds with Zig's Clang, which brings the headers of Windows and of macOS. ZIG_TARGET names the system. It is the usual
# compiler on Windows, and the cross compiler for both systems on Linux.
set(ZIG_TARGET x86_64-windows-gnu CACHE STRING "The system that Zig builds for")
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG_TARGET)
if(ZIG_TARGET MATCHES macos)
  set(CMAKE_SYSTEM_NAME Darwin)
  set(CMAKE_SYSTEM_PROCESSOR arm64)
elseif(NOT CMAKE_HOST_WIN32)
  set(CMAKE_SYSTEM_NAME Windows)
  set(CMAKE_SYSTEM_PROCESSOR AMD64)
endif()

find_program(ZIG python-zig REQUIRED)

# CMake wants each tool as one program, so a script stands for each of Zig's subcommands.
function(zig_tool variable name)
  list(JOIN ARGN " " words)
  if(CMAKE_HOST_WIN32)
    set(script ${CMAKE_BINARY_DIR}/zig-${name}.cmd)
    file(WRITE ${script} "@\"${ZIG}\" ${name} ${words} %*\n")
  else()
    # Zig makes no bundles, and macOS loads a shared library just as well. Nor does it read a list of Python's symbols,
    # and it would build its C++ library again in order to strip it.
    set(script ${CMAKE_BINARY_DIR}/zig-${name})
    file(CONFIGURE OUTPUT ${script} @ONLY CONTENT [[#!/bin/bash
words=()
for word; do
  case $word in
    -bundle) words+=(-shared) ;;
    -Wl,?*darwin-ld*) words+=(-Wl,-undefined,dynamic_lookup) ;;
    -Wl,-x | -Wl,-S) ;;
    *) words+=("$word") ;;
  esac
done
exec '@ZIG@' @name@ @words@ "${words[@]}"
]])
    file(CHMOD ${script} PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
  endif()
  set(${variable} ${script} CACHE FILEPATH "")
endfunction()

zig_tool(CMAKE_CXX_COMPILER c++ -target ${ZIG_TARGET})
zig_tool(CMAKE_AR ar)
zig_tool(CMAKE_RANLIB ranlib)
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF) # Zig's linker writes no list of its inputs.
