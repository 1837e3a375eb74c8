#!/usr/bin/env bash
set -euo pipefail
# shellcheck source=recipes/common.sh
source "$RECIPE_DIR/common.sh"

use_ccache
export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_BUILD_PARALLEL_LEVEL=$CPU_COUNT
# The builder asks for make, which the recipe does not bring and a fresh system lacks.
export CMAKE_GENERATOR=Ninja
# Our mpicc calls the system's compiler unless it is told otherwise.
export OMPI_CC=$CC OMPI_CXX=$CXX
export ZSTD_ROOT=$PREFIX

# A fixed build folder lets ccache hit.
"$PYTHON" -m pip install --verbose --no-build-isolation --no-deps \
  --config-settings=build-dir="$SRC_DIR/.build" .
