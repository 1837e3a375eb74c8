#!/usr/bin/env bash
# toolkit.sh FOLDER: lays out NVIDIA's Arm wheels from PyPI like JetPack's CUDA 12.6 toolkit.
# They are the server (sbsa) build, so this stands in for JetPack's only where nothing runs on a GPU.
set -euo pipefail

home=$1
target=$home/targets/aarch64-linux
[[ ! -e $home/include ]] || exit 0

wheels=$home/wheels
rm -rf "$wheels"
python -m pip install --quiet --no-deps --only-binary :all: --platform manylinux2014_aarch64 \
  --target "$wheels" nvidia-cuda-runtime-cu12==12.6.77 nvidia-cuda-nvcc-cu12==12.6.85 \
  nvidia-nvml-dev-cu12==12.6.77

mkdir -p "$target"
cp -r "$wheels"/nvidia/{cuda_nvcc,nvml_dev,cuda_runtime}/include "$target"
cp -r "$wheels/nvidia/cuda_runtime/lib" "$target"
rm -rf "$wheels"
ln -sf libcudart.so.12 "$target/lib/libcudart.so"
ln -sfn targets/aarch64-linux/lib "$home/lib64"
ln -s targets/aarch64-linux/include "$home/include"
