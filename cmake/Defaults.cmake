# Settings for all of Kerf's code, whether the build starts at the root or in runtime/.
include_guard(GLOBAL)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
# The commands find the libraries, and the libraries each other, by this one layout.
set(CMAKE_INSTALL_LIBDIR lib)
set(CMAKE_INSTALL_RPATH $ORIGIN $ORIGIN/../lib)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_compile_definitions(KERF_VERSION="${KERF_VERSION}")
add_compile_options(
  "$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

# Reading headers is two thirds of the work on a file. A precompiled header holds absolute paths, so
# ccache could not share it between checkouts.
option(KERF_UNITY "Compile each folder at once: faster from cold, slower after an edit" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

option(KERF_ASSERTIONS "Check the assertions of Kerf, MLIR's headers and the standard library" OFF)
if(KERF_ASSERTIONS)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-UNDEBUG;-D_GLIBCXX_ASSERTIONS>")
endif()

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH KERF_ROOT)
include(${CMAKE_CURRENT_LIST_DIR}/Layers.cmake)

find_program(KERF_CCACHE ccache)
if(KERF_CCACHE)
  # With relative paths, a copy of the sources, such as pip makes, hits the same entries.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${KERF_ROOT} CCACHE_NOHASHDIR=1 ${KERF_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()
