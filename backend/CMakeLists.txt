cmake_minimum_required(VERSION 3.18...4.0)
project(pytorch_mpi LANGUAGES CXX)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
include(cmake/PyTorch.cmake)

include(cmake/Engine.cmake)
set(without_tensors
  ${ENGINE_SOURCES}
  csrc/mpi/connection.cpp
  csrc/mpi/inquiry.cpp
  csrc/mpi/link_rate.cpp
  csrc/mpi/meeting.cpp
  csrc/mpi/notes.cpp
  csrc/mpi/runtime.cpp
  csrc/mpi/transport.cpp
  csrc/transports/shared_memory.cpp
  csrc/kernels/kernels.cpp
  csrc/store/network.cpp)
set(with_tensors
  csrc/devices/cuda_driver.cpp
  csrc/devices/device.cpp
  csrc/devices/queued_copies.cpp
  csrc/devices/snapshot.cpp
  csrc/devices/staging.cpp
  csrc/group/agreement.cpp
  csrc/group/callback_thread.cpp
  csrc/group/checks.cpp
  csrc/group/collective_queue.cpp
  csrc/group/context.cpp
  csrc/group/diagnosis.cpp
  csrc/group/flight_recorder.cpp
  csrc/group/interrupts.cpp
  csrc/group/lazy_views.cpp
  csrc/group/moving_collectives.cpp
  csrc/group/pending_calls.cpp
  csrc/group/process_group.cpp
  csrc/group/reducing_collectives.cpp
  csrc/group/stream_queue.cpp
  csrc/group/stream_transfers.cpp
  csrc/group/stream_work.cpp
  csrc/group/transfer_queue.cpp
  csrc/group/turns.cpp
  csrc/group/work.cpp
  csrc/store/store.cpp
  csrc/module.cpp)
Python_add_library(_C MODULE WITH_SOABI ${with_tensors} ${without_tensors})

# Reading PyTorch's headers takes longer than compiling any of our files, so it is done once.
set_source_files_properties(${with_tensors} PROPERTIES UNITY_GROUP with_tensors)
set_source_files_properties(${ENGINE_SOURCES} PROPERTIES UNITY_GROUP engine)
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
# Without fused multiply-add, x86 and Arm round alike.
set_source_files_properties(csrc/kernels/kernels.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-fopenmp-simd;-ffp-contract=off;-fno-trapping-math")
target_compile_options(_C PRIVATE -Wall -Wextra)
target_include_directories(_C PRIVATE csrc)
target_link_libraries(_C PRIVATE pytorch MPI::MPI_CXX Threads::Threads zstd ${CMAKE_DL_LIBS})

# PyTorch's libraries are loaded before ours, but an MPI outside the system's folders is not.
set_target_properties(_C PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS csrc/transports/transport.hpp)
first_match(declaration csrc/transports/transport.hpp "kWireProtocol = ")
string(REGEX REPLACE ".* = ([0-9]+).*" "\\1" wire_protocol "${declaration}")
file(CONFIGURE OUTPUT built_for.txt
     CONTENT "${PYTORCH_VERSION}\n${PYTORCH_GIT_VERSION}\n${wire_protocol}\n")
install(TARGETS _C DESTINATION pytorch_mpi)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/built_for.txt" DESTINATION pytorch_mpi)
