cmake_minimum_required(VERSION 3.25)
project(Shard CXX)

find_package(Kerf REQUIRED COMPONENTS Compiler)
add_executable(shard shard.cpp)
target_link_libraries(shard PRIVATE Kerf::Compiler)
add_executable(own_op own_op.cpp)
target_link_libraries(own_op PRIVATE Kerf::Compiler)
