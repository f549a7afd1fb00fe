# add_subdirectory() this folder and link to svdllm. BUILD_SHARED_LIBS chooses the kind of library.
cmake_minimum_required(VERSION 3.16)
project(svdllm C)

find_package(Threads REQUIRED)
file(GLOB SVDLLM_SOURCES "${CMAKE_CURRENT_LIST_DIR}/src/*.c" "${CMAKE_CURRENT_LIST_DIR}/kernels/*.o")
add_library(svdllm ${SVDLLM_SOURCES})
set_target_properties(svdllm PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
target_include_directories(svdllm PUBLIC "${CMAKE_CURRENT_LIST_DIR}/include")
target_link_libraries(svdllm PUBLIC Threads::Threads)
if(ANDROID)
  target_link_options(svdllm PUBLIC "-Wl,-z,max-page-size=16384")
endif()
