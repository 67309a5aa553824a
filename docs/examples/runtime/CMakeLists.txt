cmake_minimum_required(VERSION 3.25)
project(Generate C)

find_package(Kerf REQUIRED)
add_executable(generate generate.c)
target_link_libraries(generate PRIVATE Kerf::Runtime)
