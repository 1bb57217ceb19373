# A toolchain file for the SW26010 Pro. It has not been tried with the vendor's compiler.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR sw_64)
find_program(CMAKE_CXX_COMPILER NAMES swg++ sw9g++ REQUIRED)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(IMBREX_SUNWAY ON CACHE BOOL "")
