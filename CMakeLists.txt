cmake_minimum_required(VERSION 3.25)
include(cmake/Version.cmake)
project(Kerf VERSION ${KERF_VERSION} LANGUAGES C CXX)

option(KERF_TESTS "Build the tests, the CUDA emulation among them" ON)
option(KERF_FUZZ "Build for libFuzzer, under ASan and UBSan" OFF)

include(cmake/Defaults.cmake)
if(KERF_FUZZ)
  add_compile_options(-O1 -gline-tables-only -fsanitize=fuzzer-no-link,address,undefined
                      -fno-sanitize=vptr -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()
include(cmake/Mlir.cmake)
add_subdirectory(runtime)
add_subdirectory(include/kerf)
add_subdirectory(lib)
add_subdirectory(tools)

add_custom_target(commands)
foreach(target kerf-bench kerf-compile kerf-diff kerf-merge kerf-opt kerf-run kerf-translate
               kerf_collectives_mpi kerf_cuda kerf_mlir_plugin kerf_mpi)
  if(TARGET ${target})
    add_dependencies(commands ${target})
  endif()
endforeach()

if(KERF_TESTS)
  enable_testing()
  add_subdirectory(test)
endif()
