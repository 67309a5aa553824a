find_package(GTest REQUIRED)
add_subdirectory(emulation)
add_subdirectory(fuzz)

function(kerf_test_program name)
  cmake_parse_arguments(arg "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gtest_main)
  target_compile_options(${name} PRIVATE $<$<CONFIG:Release>:-O1>)
endfunction()

add_subdirectory(soak)

kerf_test_program(kerf-conformance
  SOURCES conformance/AttentionTest.cpp conformance/BitsTest.cpp conformance/CollectivesTest.cpp conformance/ExpertsTest.cpp
          conformance/RecurrentTest.cpp conformance/SelectKeysTest.cpp
          conformance/Harness.cpp conformance/RowKernelsTest.cpp conformance/SampleTest.cpp
          conformance/TensorKernelsTest.cpp
  LIBRARIES KerfCApi)

kerf_test_program(kerf-unit-tests
  SOURCES unit/AssignerTest.cpp unit/EngineTest.cpp unit/HalfTest.cpp unit/IndicesTest.cpp
          unit/NcclTest.cpp unit/PlanningTest.cpp unit/CacheTest.cpp unit/SchedulerTest.cpp unit/SearchTest.cpp
          unit/UnknownOpTest.cpp
  LIBRARIES KerfCompiler KerfCApi)
target_include_directories(kerf-unit-tests PRIVATE emulation emulation/include)
target_compile_definitions(kerf-unit-tests PRIVATE
  KERF_TEST_BUNDLES="${CMAKE_CURRENT_BINARY_DIR}"
  KERF_EMULATED_BACKEND="$<TARGET_FILE:kerf_cuda_emulated>")

kerf_test_program(kerf-property-tests
  SOURCES property/Faults.cpp property/RandomGraph.cpp property/Reference.cpp
          property/ShardingTest.cpp
  LIBRARIES KerfCompiler KerfCApi)
target_compile_definitions(kerf-property-tests PRIVATE
  KERF_EMULATED_BACKEND="$<TARGET_FILE:kerf_cuda_emulated>")

set_target_properties(kerf-conformance kerf-property-tests kerf-unit-tests PROPERTIES
  UNITY_BUILD ${KERF_UNITY})

kerf_emulate_kernels(unit/EmulationTest.cu)
kerf_test_program(kerf-emulation-tests SOURCES unit/EmulationTest.cu LIBRARIES KerfCudaStandIns)

# For the linters. test_packages.py builds them as a user would.
add_library(KerfExamples OBJECT ../docs/examples/compiler/shard.cpp ../docs/examples/runtime/generate.c)
target_link_libraries(KerfExamples PRIVATE KerfCompiler KerfRuntime)

add_executable(kerf-cpu-limits bench/Limits.cpp)
target_include_directories(kerf-cpu-limits PRIVATE bench)
target_link_libraries(kerf-cpu-limits PRIVATE KerfCApi)

add_executable(kerf-sum-orders bench/SumOrders.cpp)
target_include_directories(kerf-sum-orders PRIVATE bench)
target_link_libraries(kerf-sum-orders PRIVATE KerfCApi)

function(kerf_test_bundle target ranks)
  add_test(NAME bundle-${target} COMMAND kerf-compile ${CMAKE_CURRENT_SOURCE_DIR}/unit/tiny.json
           --target ${target} --mesh tp=${ranks} -o ${target}-tp${ranks})
  set_tests_properties(bundle-${target} PROPERTIES FIXTURES_SETUP bundles)
endfunction()
kerf_test_bundle(cpu 3)
kerf_test_bundle(cuda 1)

add_test(NAME unit COMMAND kerf-unit-tests)
set_tests_properties(unit PROPERTIES FIXTURES_REQUIRED bundles)
add_test(NAME property COMMAND kerf-property-tests)
add_test(NAME emulation-faults COMMAND kerf-emulation-tests)
add_test(NAME fuzz-seeds COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/fuzz/run ${PROJECT_BINARY_DIR}/bin
                                 ${CMAKE_CURRENT_BINARY_DIR}/alone/bin)
set_tests_properties(fuzz-seeds PROPERTIES FIXTURES_REQUIRED sanitized-runtime)
add_test(NAME lit COMMAND ${LLVM_TOOLS_BINARY_DIR}/lit -sv ${CMAKE_CURRENT_SOURCE_DIR}/lit
         -Dbuild=${PROJECT_BINARY_DIR} -Dllvm=${LLVM_TOOLS_BINARY_DIR})
add_test(NAME reference-is-current
         COMMAND diff -r -x *.d ${PROJECT_BINARY_DIR}/reference ${PROJECT_SOURCE_DIR}/docs/reference)

foreach(device cpu emulation)
  add_test(NAME conformance-${device} COMMAND kerf-conformance)
  add_test(NAME conformance-${device}-mpi
           COMMAND mpirun --allow-run-as-root --oversubscribe --bind-to none -n 3
                   $<TARGET_FILE:kerf-conformance> --gtest_filter=Collectives.*)
endforeach()
set_tests_properties(conformance-emulation conformance-emulation-mpi PROPERTIES
  ENVIRONMENT "KERF_TEST_DEVICE=cuda;KERF_CUDA_BACKEND=$<TARGET_FILE:kerf_cuda_emulated>")

# With the system's own compiler, with LLVM hidden, and unoptimised to save time. The same build
# replays the fuzzers' inputs, so it has the sanitizers.
add_test(NAME runtime-builds-alone
         COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${PROJECT_SOURCE_DIR}/runtime alone
                 --build-generator ${CMAKE_GENERATOR} --build-noclean
                 --build-target kerf-run --build-target kerf-fuzz-bundle
                 --build-target kerf-fuzz-safetensors
                 --build-options -DKERF_CUDA=OFF -DCMAKE_BUILD_TYPE=None
                                 -DCMAKE_DISABLE_FIND_PACKAGE_LLVM=ON -DKERF_FUZZ_REPLAY=ON
                 --test-command bin/kerf-run ../cpu-tp3 --random-weights --tokens 1,2)
set_tests_properties(runtime-builds-alone PROPERTIES
  FIXTURES_REQUIRED bundles FIXTURES_SETUP sanitized-runtime PROCESSORS 2)
