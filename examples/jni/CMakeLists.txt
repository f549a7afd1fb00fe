# cmake -S examples/jni -B build -DSVDLLM_SDK=/path/to/sdk && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(svdllm_jni C)

add_subdirectory("${SVDLLM_SDK}" svdllm)
add_library(svdllm_jni SHARED svdllm_jni.c)
target_link_libraries(svdllm_jni svdllm)
if(NOT ANDROID)
  find_package(JNI REQUIRED COMPONENTS JVM)
  target_include_directories(svdllm_jni PRIVATE ${JNI_INCLUDE_DIRS})
endif()
