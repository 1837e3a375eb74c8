#!/usr/bin/env bash
# Asks the installed UCX for each feature that the recipe promises.
set -euo pipefail

expect() {
  grep -Eq -- "$2" <<<"$1" || {
    echo "error: ucx lacks $3"
    exit 1
  }
}

expect "$(ucx_info -v)" "${PKG_VERSION//./\\.}" "the package's version"

config=$(ucx_info -b)
expect "$config" 'define ENABLE_MT +1' "thread support"
expect "$config" 'define HAVE_CUDA +1' "CUDA support"

modules=(ucm_cuda uct_cuda uct_cma)
if [[ $RDMA == true ]]; then
  expect "$config" 'define HAVE_IB +1' "verbs support"
  expect "$config" 'define HAVE_MLX5_DV +1' "mlx5 support"
  modules+=(uct_ib uct_rdmacm)
fi
for module in "${modules[@]}"; do
  expect "$(ls "$PREFIX/lib/ucx")" "^lib$module\.so" "the $module module"
done

devices=$(ucx_info -d 2>&1)
expect "$devices" 'Transport: posix' "the shared memory transport"
expect "$devices" 'Transport: tcp' "the TCP transport"
# Asked of the loader, since a container may deny the transport itself.
expect "$(LD_DEBUG=files ucx_info -d 2>&1)" 'calling init: .*libuct_cma' "the loading of modules"

if [[ ! -r /dev/nvidiactl && ! -r /dev/nvmap && ! -r /dev/dxg ]]; then
  if grep -E 'UCX +(WARN|ERROR).*(cuda|CUDA|nvml)' <<<"$devices"; then
    echo "error: ucx complains about CUDA on a machine without a GPU"
    exit 1
  fi
  echo "skipped the CUDA transport: this user sees no GPU"
elif [[ -z ${CUDA_VISIBLE_DEVICES-unset} ]]; then
  echo "skipped the CUDA transport: the GPU is hidden"
elif [[ $GPU == false || $(uname -m) != "$MACHINE" ]]; then
  echo "skipped the CUDA transport: this package is not for this machine's GPU"
elif grep -E '(libcuda|libnvidia-ml)\.so.*not found' <(ldd "$PREFIX/lib/ucx/libuct_cuda.so"); then
  # JetPack 5 has no NVML.
  echo "skipped the CUDA transport: this machine's driver lacks that library"
else
  expect "$devices" 'Transport: cuda_copy' "the CUDA transport on this GPU"
  echo "mpiforge: tested on a GPU"
fi
