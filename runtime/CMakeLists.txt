# Needs no LLVM. `cmake -S runtime` builds the library, its back ends, and the commands that run bundles.
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  cmake_minimum_required(VERSION 3.25)
  include(../cmake/Version.cmake)
  project(KerfRuntime VERSION ${KERF_VERSION} LANGUAGES CXX)
  include(../cmake/Defaults.cmake)
  option(KERF_FUZZ_REPLAY "Also build what replays the fuzzers' inputs, under ASan and UBSan" OFF)
  if(KERF_FUZZ_REPLAY)
    add_link_options(-fsanitize=address,undefined)
  endif()
  add_subdirectory(../tools tools)
  if(KERF_FUZZ_REPLAY)
    add_compile_options(-fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
  endif()
endif()

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
find_package(hwy REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Threads REQUIRED)

# From the bottom up. docs/architecture.md has the picture.
kerf_layer(KerfSupport support
  SOURCES File.cpp Machine.cpp Output.cpp Units.cpp)
target_include_directories(KerfSupport PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_link_libraries(KerfSupport PUBLIC $<BUILD_INTERFACE:Threads::Threads>)

kerf_layer(KerfFormat format USES support
  SOURCES Box.cpp Bundle.cpp Checkpoint.cpp CodeBlock.cpp DType.cpp Encoding.cpp HostTensor.cpp Json.cpp
          Merging.cpp Packed.cpp Packing.cpp Quantize.cpp Safetensors.cpp Unread.cpp)
set(schemas ${CMAKE_CURRENT_SOURCE_DIR}/format/Graph.fbs ${CMAKE_CURRENT_SOURCE_DIR}/format/Program.fbs)
set(generated format/Graph_generated.h format/Program_generated.h)
find_program(KERF_FLATC flatc REQUIRED)
add_custom_command(
  OUTPUT ${generated}
  COMMAND ${KERF_FLATC} --cpp --cpp-std c++17 --scoped-enums --reflect-types -o format ${schemas}
  DEPENDS ${schemas})
list(TRANSFORM generated PREPEND ${CMAKE_CURRENT_BINARY_DIR}/)
target_sources(KerfFormat PRIVATE ${generated})
find_path(KERF_XXHASH_INCLUDE xxhash.h REQUIRED)
target_include_directories(KerfFormat SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>
                                             PRIVATE ${KERF_XXHASH_INCLUDE})
target_link_libraries(KerfFormat PUBLIC $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

kerf_layer(KerfHal hal USES format support
  SOURCES Plugins.cpp Step.cpp)
target_link_libraries(KerfHal PRIVATE ${CMAKE_DL_LIBS})
kerf_layer(KerfComm comm USES hal support
  SOURCES ThreadGroup.cpp)
kerf_layer(KerfCpu cpu USES hal support
  SOURCES Attention.cpp Background.cpp BlockAttention.cpp CodedLinear.cpp CpuDevice.cpp
          DenseAttention.cpp Experts.cpp Formula.cpp Host.cpp LatentAttention.cpp Linear.cpp
          Matmul.cpp Movement.cpp Panels.cpp Recurrent.cpp Rotary.cpp RowAttention.cpp Rowwise.cpp
          Sample.cpp SelectKeys.cpp Tensors.cpp ThreadPool.cpp)
# Highway includes each kernel's file again for every instruction set.
set_target_properties(KerfCpu PROPERTIES UNITY_BUILD OFF)
# SSSE3 adds nothing over the portable code, and the kernels assume vectors of a fixed size.
target_compile_definitions(KerfCpu PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")
target_link_libraries(KerfCpu PUBLIC hwy::hwy)
if(KERF_FUZZ_REPLAY)
  # UBSan would double the time for each instruction set, and the kernels read no file.
  target_compile_options(KerfCpu PRIVATE -fno-sanitize=undefined)
endif()
kerf_check_includes(cuda hal support)

kerf_layer(KerfWeights weights USES hal format support
  SOURCES Arrangement.cpp CodedRows.cpp Parameters.cpp PieceReader.cpp RandomWeights.cpp Weights.cpp)
kerf_layer(KerfTrace trace USES hal format support
  SOURCES Summary.cpp TraceFolder.cpp)
kerf_layer(KerfExec exec USES trace weights cpu comm hal format support
  SOURCES Arenas.cpp Binding.cpp Calibration.cpp Exchange.cpp Executor.cpp GraphRunner.cpp
          LocalRanks.cpp LocalStep.cpp Scorer.cpp Sizes.cpp StateBinding.cpp StepRunner.cpp
          StridedWork.cpp Tracer.cpp)
kerf_layer(KerfServe serve USES exec weights hal format support
  SOURCES Adjustments.cpp Cache.cpp CacheSize.cpp Checks.cpp Drafts.cpp Engine.cpp GraphEngine.cpp
          GraphRank.cpp Pool.cpp Rank.cpp Replicas.cpp Request.cpp Scheduler.cpp Tensors.cpp
          Watcher.cpp)
kerf_layer(KerfCApi capi OBJECT USES serve exec hal format support
  SOURCES EngineApi.cpp GraphApi.cpp PythonApi.cpp)
target_include_directories(KerfCApi PUBLIC include)

add_library(KerfRuntime SHARED)
set_target_properties(KerfRuntime PROPERTIES OUTPUT_NAME kerf_runtime EXPORT_NAME Runtime)
target_include_directories(KerfRuntime PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(KerfRuntime PRIVATE KerfCApi)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)
if(MPI_FOUND)
  add_library(kerf_mpi MODULE comm/ControlSocket.cpp comm/Monitor.cpp comm/MpiGroup.cpp)
  target_link_libraries(kerf_mpi PRIVATE KerfFormat MPI::MPI_CXX Threads::Threads)
  add_library(kerf_collectives_mpi SHARED comm/MpiCollectives.cpp)
  target_include_directories(kerf_collectives_mpi PRIVATE include)
  target_link_libraries(kerf_collectives_mpi PRIVATE MPI::MPI_CXX)
  # FindMPI also names the library of the C++ bindings, which Open MPI 5 no longer has.
  target_link_options(kerf_mpi PRIVATE LINKER:--as-needed)
  target_link_options(kerf_collectives_mpi PRIVATE LINKER:--as-needed)
  install(TARGETS kerf_mpi kerf_collectives_mpi LIBRARY DESTINATION lib)
endif()

add_subdirectory(cuda)
if(KERF_FUZZ_REPLAY)
  add_subdirectory(../test/fuzz fuzz)
endif()

install(TARGETS KerfRuntime EXPORT KerfRuntime INCLUDES DESTINATION include)
install(EXPORT KerfRuntime NAMESPACE Kerf:: DESTINATION lib/cmake/Kerf)
install(DIRECTORY include/ DESTINATION include)
include(CMakePackageConfigHelpers)
configure_file(../cmake/KerfConfig.cmake.in package/KerfConfig.cmake @ONLY)
write_basic_package_version_file(package/KerfConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/package/ DESTINATION lib/cmake/Kerf)
if(SKBUILD)
  include(../cmake/Wheel.cmake)
endif()
