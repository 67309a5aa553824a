set(schemas ${CMAKE_CURRENT_SOURCE_DIR}/Graph.fbs ${CMAKE_CURRENT_SOURCE_DIR}/Program.fbs)
set(generated Graph_generated.h Program_generated.h)
find_program(KERF_FLATC flatc REQUIRED)
add_custom_command(
  OUTPUT ${generated}
  COMMAND ${KERF_FLATC} --cpp --cpp-std c++17 --scoped-enums --reflect-types
          -o ${CMAKE_CURRENT_BINARY_DIR} ${schemas}
  DEPENDS ${schemas})

add_library(KerfFormat STATIC
  Bundle.cpp Checkpoint.cpp DType.cpp File.cpp HostTensor.cpp Json.cpp Safetensors.cpp ${generated})
target_include_directories(KerfFormat PUBLIC ..)
target_include_directories(KerfFormat SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR}/..)
target_link_libraries(KerfFormat PUBLIC nlohmann_json::nlohmann_json)
