# Needs no LLVM. `cmake -S runtime` builds the library, its back ends, and the commands that run bundles.
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  cmake_minimum_required(VERSION 3.25)
  include(../cmake/Version.cmake)
  project(KerfRuntime VERSION ${KERF_VERSION} LANGUAGES CXX)
  include(../cmake/Defaults.cmake)
  add_subdirectory(../tools tools)
endif()

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
find_package(hwy REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Threads REQUIRED)
add_subdirectory(format)

add_library(KerfRuntimeCore OBJECT
  comm/ThreadTeam.cpp
  core/Adjustments.cpp
  core/Binding.cpp
  core/CApi.cpp
  core/CacheSize.cpp
  core/Calibration.cpp
  core/Engine.cpp
  core/Exchange.cpp
  core/Executor.cpp
  core/LocalRanks.cpp
  core/LocalStep.cpp
  core/OutputApi.cpp
  core/Parameters.cpp
  core/PieceReader.cpp
  core/Plugins.cpp
  core/Rank.cpp
  core/Replicas.cpp
  core/Request.cpp
  core/Scheduler.cpp
  core/Step.cpp
  core/Weights.cpp
  cpu/Attention.cpp
  cpu/Background.cpp
  cpu/CpuDevice.cpp
  cpu/DenseAttention.cpp
  cpu/Experts.cpp
  cpu/Host.cpp
  cpu/Linear.cpp
  cpu/Movement.cpp
  cpu/Panels.cpp
  cpu/Rotary.cpp
  cpu/Rowwise.cpp
  cpu/Sample.cpp
  cpu/Tensors.cpp
  cpu/ThreadPool.cpp
  graph/Arithmetic.cpp
  graph/CApi.cpp
  graph/GraphEngine.cpp
  graph/GraphRank.cpp
  graph/Movement.cpp
  graph/Tensor.cpp
  graph/Workspace.cpp
  trace/Summary.cpp
  trace/TraceFolder.cpp
  trace/Tracer.cpp)
target_include_directories(KerfRuntimeCore PUBLIC include)
# SSSE3 adds nothing over the portable code, and the kernels assume vectors of a fixed size.
target_compile_definitions(KerfRuntimeCore PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")
target_link_libraries(KerfRuntimeCore PUBLIC KerfFormat hwy::hwy Threads::Threads ${CMAKE_DL_LIBS})

add_library(KerfRuntime SHARED)
set_target_properties(KerfRuntime PROPERTIES OUTPUT_NAME kerf_runtime EXPORT_NAME Runtime)
target_include_directories(KerfRuntime PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(KerfRuntime PRIVATE KerfRuntimeCore)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)
if(MPI_FOUND)
  add_library(kerf_mpi MODULE comm/Line.cpp comm/Monitor.cpp comm/MpiTeam.cpp)
  target_link_libraries(kerf_mpi PRIVATE KerfFormat MPI::MPI_CXX Threads::Threads)
  # FindMPI also names the library of the C++ bindings, which Open MPI 5 no longer has.
  target_link_options(kerf_mpi PRIVATE LINKER:--as-needed)
  install(TARGETS kerf_mpi LIBRARY DESTINATION lib)
endif()

add_subdirectory(cuda)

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
