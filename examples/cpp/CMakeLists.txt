cmake_minimum_required(VERSION 3.24)
project(examples LANGUAGES CXX)

find_package(dllm_fast REQUIRED)
foreach(name sample unmask)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE dllm_fast::cpu)
endforeach()
