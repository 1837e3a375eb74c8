cmake_minimum_required(VERSION 3.18...4.0)
project(simulated_device LANGUAGES CXX)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Python REQUIRED COMPONENTS Interpreter)
include(../../../backend/cmake/PyTorch.cmake)

add_library(simulated_device MODULE simulated_device.cpp)
target_compile_options(simulated_device PRIVATE -O0)
target_link_libraries(simulated_device PRIVATE pytorch)
