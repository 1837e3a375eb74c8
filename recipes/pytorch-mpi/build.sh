#!/usr/bin/env bash
set -euo pipefail

CCACHE_DIR=$(realpath -m "$CCACHE_DIR")
# The compilers are unpacked anew for every build, so their times say nothing.
export CCACHE_COMPILERCHECK=content CMAKE_CXX_COMPILER_LAUNCHER=ccache
export CMAKE_BUILD_PARALLEL_LEVEL=$CPU_COUNT
# Our mpicc calls the system's compiler unless it is told otherwise.
export OMPI_CC=$CC OMPI_CXX=$CXX

# A fixed build folder lets ccache hit.
"$PYTHON" -m pip install --verbose --no-build-isolation --no-deps \
  --config-settings=build-dir="$SRC_DIR/.build" .
