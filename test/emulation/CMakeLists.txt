# The CUDA back end's own sources, built for the host. Never installed, and never a fallback.
find_package(Boost REQUIRED COMPONENTS context)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

add_library(KerfCudaStandIns STATIC
  Blas.cpp Devices.cpp Memory.cpp Nccl.cpp Streams.cpp Threads.cpp)
target_include_directories(KerfCudaStandIns PUBLIC . include)
target_link_libraries(KerfCudaStandIns PUBLIC KerfFormat PRIVATE Boost::context)

# Makes each load and store in these files call a check in Threads.cpp. Without vectorising, the
# accesses are those that the source asks for.
function(kerf_emulate_kernels)
  set(options -fsanitize=kernel-address -O1 -fno-strict-aliasing -Wno-unknown-pragmas)
  set(settings asan-instrumentation-with-call-threshold=0 asan-stack=0 asan-globals=0)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    list(TRANSFORM settings PREPEND --param=)
  else()
    list(TRANSFORM settings PREPEND -mllvm=-)
    list(APPEND options -Wno-pass-failed)
  endif()
  set_source_files_properties(${ARGN} PROPERTIES
    LANGUAGE CXX COMPILE_OPTIONS "${options};${settings}")
endfunction()

kerf_emulate_kernels(${KERF_CUDA_KERNEL_SOURCES})
add_library(kerf_cuda_emulated MODULE ${KERF_CUDA_HOST_SOURCES} ${KERF_CUDA_KERNEL_SOURCES})
target_link_libraries(kerf_cuda_emulated PRIVATE KerfCudaStandIns)
