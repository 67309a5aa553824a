# The tests build these same files for the host.
set(host CopyLink.cpp CudaDevice.cpp Gemm.cpp Linears.cpp NcclLink.cpp Plugin.cpp)
set(kernels Attention.cu CodedProducts.cu Elementwise.cu Experts.cu LatentAttention.cu Norm.cu
            Products.cu Recurrent.cu RecurrentChunks.cu Rotary.cu Sample.cu SelectKeys.cu
            TensorAttention.cu Tensors.cu)
list(TRANSFORM host PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
list(TRANSFORM kernels PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/kernels/)
set(KERF_CUDA_HOST_SOURCES ${host} CACHE INTERNAL "")
set(KERF_CUDA_KERNEL_SOURCES ${kernels} CACHE INTERNAL "")

set(KERF_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO if a toolkit is found")
if(NOT KERF_CUDA)
  return()
endif()

find_program(KERF_NVCC nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
if(KERF_NVCC)
  file(REAL_PATH ${KERF_NVCC} nvcc)
  cmake_path(GET nvcc PARENT_PATH toolkit)
  cmake_path(GET toolkit PARENT_PATH toolkit)
  find_path(KERF_NCCL_INCLUDE nccl.h HINTS ENV NCCL_HOME ${toolkit} PATH_SUFFIXES include)
  find_library(KERF_NCCL NAMES nccl libnccl.so.2 HINTS ENV NCCL_HOME ${toolkit}
               PATH_SUFFIXES lib64 lib)
endif()
if(NOT KERF_NVCC OR NOT KERF_NCCL_INCLUDE OR NOT KERF_NCCL)
  set(severity FATAL_ERROR)
  if(KERF_CUDA STREQUAL AUTO)
    set(severity STATUS)
  endif()
  message(${severity} "No CUDA back end: it needs nvcc (CUDA_HOME) and NCCL (NCCL_HOME)")
  return()
endif()

set(CMAKE_CUDA_COMPILER ${KERF_NVCC} CACHE FILEPATH "")
set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90 100-real 120-real CACHE STRING "")
enable_language(CUDA)
# Debian 12's CMake, 3.25.1, does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
find_package(CUDAToolkit REQUIRED)

add_library(kerf_cuda MODULE ${host} ${kernels})
set_target_properties(kerf_cuda PROPERTIES CUDA_STANDARD 20 CUDA_EXTENSIONS OFF CUDA_RUNTIME_LIBRARY None)
target_include_directories(kerf_cuda PRIVATE ptx)
target_include_directories(kerf_cuda SYSTEM PRIVATE ${KERF_NCCL_INCLUDE})
target_compile_options(kerf_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-lineinfo;--compress-mode=size;-Xptxas=--warn-on-spills,--warning-as-error>")
target_link_libraries(kerf_cuda PRIVATE
  KerfFormat CUDA::cudart_static CUDA::cublasLt ${KERF_NCCL} Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS kerf_cuda LIBRARY DESTINATION lib)
