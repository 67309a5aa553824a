# Each folder of lib/ and runtime/ is a library, which may include only the folders that it names.
include_guard(GLOBAL)

# kerf_check_includes(FOLDER ALLOWED...) fails if the folder's code includes any other of Kerf's.
# Static libraries that share a root of includes would not catch that by themselves.
function(kerf_check_includes folder)
  set(roots ${CMAKE_CURRENT_SOURCE_DIR}/${folder} ${KERF_ROOT}/include/kerf/${folder})
  list(TRANSFORM roots APPEND /*)
  file(GLOB_RECURSE files ${roots})
  list(FILTER files INCLUDE REGEX "\\.(cpp|h|cu|cuh)$")
  # The dialect's attributes hold ranges, so that header stands below every folder.
  list(JOIN ARGN | others)
  set(allowed "\"(llvm|mlir|(kerf/)?(${folder}|${others}))/|kerf/runtime.h|kerf/Planning/Ranges.h")
  foreach(file ${files})
    file(STRINGS ${file} lines REGEX "^#include \"(kerf/[A-Za-z]+/|[a-z]+/)")
    list(FILTER lines EXCLUDE REGEX "${allowed}")
    if(lines)
      message(SEND_ERROR "${file} may include only ${ARGN}, but has ${lines}")
    endif()
  endforeach()
endfunction()

# kerf_layer(TARGET FOLDER [OBJECT] USES FOLDERS... SOURCES FILES...). Those that it uses must have
# been declared before, so there can be no cycle.
function(kerf_layer target folder)
  cmake_parse_arguments(arg OBJECT "" "USES;SOURCES" ${ARGN})
  list(TRANSFORM arg_SOURCES PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/)
  if(arg_OBJECT)
    add_library(${target} OBJECT ${arg_SOURCES})
  else()
    add_library(${target} STATIC ${arg_SOURCES})
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${KERF_UNITY})
  foreach(lower ${arg_USES})
    get_property(library GLOBAL PROPERTY KERF_LAYER_${lower})
    if(NOT library)
      message(FATAL_ERROR "${folder} uses ${lower}, which is no layer below it")
    endif()
    target_link_libraries(${target} PUBLIC ${library})
  endforeach()
  set_property(GLOBAL PROPERTY KERF_LAYER_${folder} ${target})
  kerf_check_includes(${folder} ${folder} ${arg_USES})
endfunction()
