# Against an installed imbrex: cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.22)
project(imbrex_examples LANGUAGES CXX)

find_package(imbrex 0.1 REQUIRED)
find_package(OpenMP REQUIRED)

add_executable(train_vit ../train_vit.cpp)
target_link_libraries(train_vit PRIVATE imbrex::imbrex)

add_executable(own_kernel own_kernel.cpp)
target_link_libraries(own_kernel PRIVATE imbrex::imbrex OpenMP::OpenMP_CXX)
target_compile_features(own_kernel PRIVATE cxx_std_20)
