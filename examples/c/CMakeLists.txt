# cmake -S examples/c -B build -DSVDLLM_SDK=/path/to/sdk && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(generate C)

add_subdirectory("${SVDLLM_SDK}" svdllm)
add_executable(generate generate.c)
target_link_libraries(generate svdllm)
