# The build matrix. docs/variants.md describes this format.

channels: [conda-forge]

variant:
  c_compiler: gcc
  c_compiler_version: 14
  cxx_compiler: gxx
  cxx_compiler_version: 14
  c_stdlib: sysroot
  # The glibc floor. rdma-core needs 2.28.
  c_stdlib_version: 2.28

labels:
  cuda_version: cu
  python: py

providers:
  conda-forge:
    links: [pytorch]

systems:
  x86cpu:
    platform: linux-64
    variant:
      cuda_target: x86_64-linux
      pytorch_build: cpu_mkl_*
  x86gpu:
    platform: linux-64
    gpu_archs: [7.5, 8.0, 8.6, 9.0, 10.0, 12.0]
    variant:
      cuda_target: x86_64-linux

matrix:
  - system: x86cpu
    cuda: [12.9, 13.0]
    python: [3.10, 3.11, 3.12, 3.13]
    torch: [2.10, 2.13]
  - system: x86gpu
    cuda: [12.9, 13.0]
    python: [3.10, 3.11, 3.12, 3.13]
    torch: [2.10, 2.13]

rules:
  - {match: {torch: 2.6}, variant: {pytorch_version: 2.6.0}}
  - {match: {torch: 2.7}, variant: {pytorch_version: 2.7.1}}
  - {match: {torch: 2.8}, variant: {pytorch_version: 2.8.0}}
  - {match: {torch: 2.10}, variant: {pytorch_version: 2.10.0}}
  - {match: {torch: 2.13}, variant: {pytorch_version: 2.13.0}}
  - {match: {torch: 2.14}, variant: {pytorch_version: 2.14.1}}
  - {match: {system: x86gpu, cuda: 12.9}, variant: {pytorch_build: cuda129_mkl_*}}
  - {match: {system: x86gpu, cuda: 13.0}, variant: {pytorch_build: cuda130_mkl_*}}

exclude:
  - match: {torch: "<2.6"}
    reason: The backend needs PyTorch 2.6 or later.
  - match: {python: "<3.10"}
    reason: The backend needs Python 3.10 or later.
