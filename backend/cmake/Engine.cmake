# The part of the backend that knows neither PyTorch nor MPI. The unit tests compile it too.
include("${CMAKE_CURRENT_LIST_DIR}/Zstd.cmake")
get_filename_component(CSRC "${CMAKE_CURRENT_LIST_DIR}/../csrc" ABSOLUTE)
file(GLOB_RECURSE ENGINE_SOURCES CONFIGURE_DEPENDS "${CSRC}/core/*.cpp" "${CSRC}/comm/*.cpp")
# Without fused multiply-add, x86 and Arm round alike.
set_source_files_properties("${CSRC}/core/kernels/kernels.cpp" PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "-O3;-fopenmp-simd;-ffp-contract=off;-fno-trapping-math")
include("${CMAKE_CURRENT_LIST_DIR}/Layers.cmake")
