cmake_minimum_required(VERSION 3.18...4.0)
project(pytorch_mpi LANGUAGES CXX)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
include(cmake/PyTorch.cmake)

include(cmake/Engine.cmake)
file(GLOB mpi_sources CONFIGURE_DEPENDS csrc/mpi/*.cpp)
file(GLOB_RECURSE torch_sources CONFIGURE_DEPENDS csrc/torch/*.cpp)
Python_add_library(_C MODULE WITH_SOABI ${torch_sources} ${ENGINE_SOURCES} ${mpi_sources})

# Reading PyTorch's headers takes longer than compiling any of our files, so it is done once.
set_source_files_properties(${torch_sources} PROPERTIES UNITY_GROUP torch)
set_source_files_properties(${ENGINE_SOURCES} PROPERTIES UNITY_GROUP engine)
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_compile_options(_C PRIVATE -Wall -Wextra)
target_include_directories(_C PRIVATE csrc)
target_link_libraries(_C PRIVATE pytorch MPI::MPI_CXX Threads::Threads zstd ${CMAKE_DL_LIBS})

# PyTorch's libraries are loaded before ours, but an MPI outside the system's folders is not.
set_target_properties(_C PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS csrc/core/transports/transport.hpp)
first_match(declaration csrc/core/transports/transport.hpp "kWireProtocol = ")
string(REGEX REPLACE ".* = ([0-9]+).*" "\\1" wire_protocol "${declaration}")
file(CONFIGURE OUTPUT built_for.txt
     CONTENT "${PYTORCH_VERSION}\n${PYTORCH_GIT_VERSION}\n${wire_protocol}\n")
install(TARGETS _C DESTINATION pytorch_mpi)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/built_for.txt" DESTINATION pytorch_mpi)
