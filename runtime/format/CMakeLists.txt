set(schemas ${CMAKE_CURRENT_SOURCE_DIR}/Graph.fbs ${CMAKE_CURRENT_SOURCE_DIR}/Program.fbs)
set(generated Graph_generated.h Program_generated.h)
find_program(KERF_FLATC flatc REQUIRED)
add_custom_command(
  OUTPUT ${generated}
  COMMAND ${KERF_FLATC} --cpp --cpp-std c++17 --scoped-enums --reflect-types
          -o ${CMAKE_CURRENT_BINARY_DIR} ${schemas}
  DEPENDS ${schemas})

add_library(KerfFormat STATIC
  Box.cpp Bundle.cpp Checkpoint.cpp DType.cpp File.cpp HostTensor.cpp Json.cpp Machine.cpp
  Merging.cpp Output.cpp Packed.cpp Packing.cpp Safetensors.cpp Units.cpp Unread.cpp ${generated})
find_path(KERF_XXHASH_INCLUDE xxhash.h REQUIRED)
target_include_directories(KerfFormat PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/..>)
target_include_directories(KerfFormat SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}/..>
                                             PRIVATE ${KERF_XXHASH_INCLUDE})
target_link_libraries(KerfFormat PUBLIC $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
                                 PRIVATE $<BUILD_INTERFACE:Threads::Threads>)
