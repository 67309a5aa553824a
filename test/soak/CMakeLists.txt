find_package(hwy REQUIRED)

function(kerf_soak_bundle name)
  add_test(NAME bundle-soak-${name}
           COMMAND kerf-compile ${CMAKE_CURRENT_SOURCE_DIR}/windowed.json ${ARGN} -o soak-${name})
  set_tests_properties(bundle-soak-${name} PROPERTIES FIXTURES_SETUP soak-bundles)
endfunction()
kerf_soak_bundle(alone)
kerf_soak_bundle(tp3 --mesh tp=3)
kerf_soak_bundle(stages --mesh pp=2,cp=2 --overlap)
kerf_soak_bundle(replicas --mesh dp=2,tp=2 --shard-weights --sequence-parallel)

kerf_test_program(kerf-soak SOURCES SoakTest.cpp LIBRARIES KerfServe)

# The language model's part of the runtime again, for one instruction set, to save time.
set(sources)
foreach(layer Comm Cpu Exec Hal Serve Trace Weights)
  get_target_property(own Kerf${layer} SOURCES)
  list(APPEND sources ${own})
  if(NOT layer STREQUAL Cpu)
    set_source_files_properties(${own} PROPERTIES UNITY_GROUP ${layer})
  endif()
endforeach()
list(FILTER sources EXCLUDE REGEX Calibration)
kerf_test_program(kerf-soak-tsan SOURCES SoakTest.cpp ${sources} LIBRARIES KerfFormat hwy::hwy ${CMAKE_DL_LIBS})
target_compile_definitions(kerf-soak-tsan PRIVATE HWY_COMPILE_ONLY_EMU128 HWY_BROKEN_EMU128=0)
target_compile_options(kerf-soak-tsan PRIVATE -fsanitize=thread)
target_link_options(kerf-soak-tsan PRIVATE -fsanitize=thread)
set_target_properties(kerf-soak-tsan PROPERTIES
  EXPORT_COMPILE_COMMANDS OFF UNITY_BUILD ${KERF_UNITY} UNITY_BUILD_MODE GROUP)

foreach(name soak soak-tsan)
  target_compile_definitions(kerf-${name} PRIVATE KERF_TEST_BUNDLES="${CMAKE_CURRENT_BINARY_DIR}")
  add_test(NAME ${name} COMMAND kerf-${name})
  set_tests_properties(${name} PROPERTIES FIXTURES_REQUIRED soak-bundles)
endforeach()
