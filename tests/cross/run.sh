#!/usr/bin/env bash
# Cross-builds the whole stack for JetPack 6 and tests it under qemu. Arguments go to the driver.
set -euo pipefail

here=$(dirname "$0")
inputs=${MPIFORGE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/mpiforge}/cross-inputs

bash "$here/toolkit.sh" "$inputs/cuda-12.6"
python -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 \
  --platform manylinux_2_28_aarch64 --dest "$inputs" torch==2.9.1

mpiforge build --target jp6-cu126-py312-torch2.9 --variants "$here/substitutes.yaml" \
  --cuda-home "$inputs/cuda-12.6" --channel build/cross-channel \
  --source "pytorch=$inputs/torch-2.9.1-cp312-cp312-manylinux_2_28_aarch64.whl" "$@"
python "$here/vector_code.py" build/cross-channel
