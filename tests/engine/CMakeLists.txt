cmake_minimum_required(VERSION 3.18...4.0)
project(engine_tests LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(doctest REQUIRED)
find_package(Threads REQUIRED)
include(../../backend/cmake/Engine.cmake)
file(GLOB tests CONFIGURE_DEPENDS *.cpp)
enable_testing()

# The slower one comes first, so that it does not end alone.
foreach(sanitizer thread address)
  add_executable(${sanitizer} ${tests} ${ENGINE_SOURCES})
  # One file for each program spares reading the same headers twenty times.
  set_target_properties(${sanitizer} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(${sanitizer} PRIVATE "${CSRC}")
  target_compile_definitions(${sanitizer} PRIVATE DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN)
  target_compile_options(${sanitizer} PRIVATE -O1 -g1 -Wall -Wextra -fsanitize=${sanitizer})
  target_link_options(${sanitizer} PRIVATE -fsanitize=${sanitizer})
  target_link_libraries(${sanitizer} PRIVATE doctest::doctest Threads::Threads zstd)
  add_test(NAME ${sanitizer}-quick COMMAND ${sanitizer} --duration --test-suite-exclude=slow)
  add_test(NAME ${sanitizer}-slow COMMAND ${sanitizer} --duration --test-suite=slow)
endforeach()
