# Describes Zstandard as the target `zstd`. Ubuntu 22.04 and older ship no CMake package for it.
find_path(ZSTD_INCLUDE_DIR zstd.h HINTS ENV ZSTD_ROOT PATH_SUFFIXES include)
find_library(ZSTD_LIBRARY zstd HINTS ENV ZSTD_ROOT PATH_SUFFIXES lib)
if(NOT ZSTD_INCLUDE_DIR OR NOT ZSTD_LIBRARY)
  message(FATAL_ERROR "Zstandard was not found. Install it, as with `apt install libzstd-dev` or "
                      "`conda install zstd`, or set ZSTD_ROOT to its prefix.")
endif()
add_library(zstd INTERFACE)
target_include_directories(zstd SYSTEM INTERFACE "${ZSTD_INCLUDE_DIR}")
target_link_libraries(zstd INTERFACE "${ZSTD_LIBRARY}")
