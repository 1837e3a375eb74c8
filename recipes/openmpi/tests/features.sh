#!/usr/bin/env bash
# Asks the installed Open MPI for each feature that the recipe promises.
set -euo pipefail

info=$(ompi_info --parsable --all)
for feature in \
  "ompi:version:full:$PKG_VERSION" \
  mpi_built_with_cuda_support:value:true \
  opal_cuda_support:value:true \
  mca:pml:ucx:version \
  "MPI_THREAD_MULTIPLE: yes"; do
  grep -Fq -- "$feature" <<<"$info" || {
    echo "error: ompi_info does not report $feature"
    exit 1
  }
done

if [[ ! -f $PREFIX/lib/openmpi/mca_accelerator_cuda.so ]]; then
  echo "error: the CUDA accelerator component is missing"
  exit 1
fi
