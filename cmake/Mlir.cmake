# Finds MLIR 22, and wraps its TableGen.
find_package(MLIR CONFIG HINTS /usr/lib/llvm-22/lib/cmake/mlir)
if(NOT MLIR_FOUND OR NOT LLVM_VERSION_MAJOR EQUAL 22)
  message(FATAL_ERROR
    "Kerf's compiler needs MLIR 22. On Debian, install libmlir-22-dev, mlir-22-tools and "
    "llvm-22-dev; elsewhere, set MLIR_DIR. The runtime builds without it: cmake -S runtime")
endif()
find_program(KERF_TBLGEN mlir-tblgen HINTS ${LLVM_TOOLS_BINARY_DIR} NO_DEFAULT_PATH REQUIRED)

# A wheel has no LLVM to rely on. MLIR's own targets for its archives would bring the shared library.
add_library(Kerf::MLIR INTERFACE IMPORTED GLOBAL)
target_include_directories(Kerf::MLIR INTERFACE ${MLIR_INCLUDE_DIRS} ${LLVM_INCLUDE_DIRS})
if(SKBUILD)
  file(GLOB archives ${LLVM_LIBRARY_DIR}/libMLIR*.a)
  llvm_map_components_to_libnames(parts BinaryFormat BitstreamReader Demangle Remarks Support TargetParser)
  list(TRANSFORM parts REPLACE ".+" "${LLVM_LIBRARY_DIR}/lib\\0.a")
  target_link_libraries(Kerf::MLIR INTERFACE
    -Wl,--start-group ${archives} ${parts} -Wl,--end-group -l:libz.a -l:libzstd.a)
  target_link_options(Kerf::MLIR INTERFACE -Wl,--gc-sections)
else()
  target_link_libraries(Kerf::MLIR INTERFACE MLIR LLVM)
endif()

# kerf_tablegen(INPUT OUTPUT ARGS...) appends the generated file to the list `generated`.
function(kerf_tablegen input output)
  cmake_path(ABSOLUTE_PATH output BASE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  cmake_path(GET output PARENT_PATH folder)
  file(MAKE_DIRECTORY ${folder})
  list(TRANSFORM MLIR_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE includes)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${KERF_TBLGEN} ${ARGN} ${includes} -I${PROJECT_SOURCE_DIR}/include --write-if-changed
            ${CMAKE_CURRENT_SOURCE_DIR}/${input} -o ${output} -d ${output}.d
    DEPENDS ${input}
    DEPFILE ${output}.d)
  set(generated ${generated} ${output} PARENT_SCOPE)
endfunction()
