cmake_minimum_required(VERSION 3.24)
project(unmask LANGUAGES CXX)

find_package(dllm_fast REQUIRED)
add_executable(unmask unmask.cpp)
target_link_libraries(unmask PRIVATE dllm_fast::cpu)
