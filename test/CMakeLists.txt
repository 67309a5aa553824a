find_package(GTest REQUIRED)
find_package(MPI COMPONENTS CXX)
add_subdirectory(emulation)

function(kerf_test_program name)
  cmake_parse_arguments(arg "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gtest_main)
  target_compile_options(${name} PRIVATE $<$<CONFIG:Release>:-O1>)
endfunction()

kerf_test_program(kerf-conformance
  SOURCES conformance/AttentionTest.cpp conformance/CollectivesTest.cpp conformance/Harness.cpp
          conformance/RowKernelsTest.cpp conformance/SampleTest.cpp
  LIBRARIES KerfRuntimeCore)

add_executable(kerf-cpu-limits bench/Limits.cpp)
target_include_directories(kerf-cpu-limits PRIVATE bench)
target_link_libraries(kerf-cpu-limits PRIVATE KerfRuntimeCore)
