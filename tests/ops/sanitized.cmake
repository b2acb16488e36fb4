# test_sanitized.py has CMake include this file, to leave out compiling that no test gains from.
function(shorten_build)
  # The bindings are sanitized too, but nearly all their code is pybind11's, and runs once.
  target_compile_options(_cpu PRIVATE -O0)
  # A path that this CPU can't run gets no functions.
  foreach(isa IN LISTS UNUSABLE_ISAS)
    if(TARGET dllm_fast_${isa})
      set(empty ${PROJECT_BINARY_DIR}/${isa}.cpp)
      file(WRITE ${empty} "#include \"cpu/path.h\"\n"
        "const dllm_fast::cpu::Path dllm_fast::cpu::${isa}::path = {};\n")
      set_target_properties(dllm_fast_${isa} PROPERTIES SOURCES ${empty})
    endif()
  endforeach()
endfunction()

cmake_language(DEFER CALL shorten_build)
