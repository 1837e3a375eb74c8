package:
  name: ucx
  version: ${{ ucx_version }}

source:
  url: ${{ ucx_url }}
  sha256: ${{ ucx_sha256 }}

build:
  script:
    file: build.sh
    env:
      CUDA_TARGET: ${{ cuda_target }}
      SYSTEM_CUDA: ${{ cuda_home if toolkit == "system" else "none" }}
      CUDA_IPC: ${{ "true" if cuda_ipc else "false" }}
      RDMA: ${{ "true" if rdma else "false" }}
      CCACHE_DIR: ${{ env.get("CCACHE_DIR", default=".ccache") }}
  dynamic_linking:
    # Only the CUDA modules need these, and UCX skips a module that it cannot load.
    missing_dso_allowlist:
      - libcuda.so.*
      - libnvidia-ml.so.*
      - if: toolkit == "system" or not gpu
        then: "**/libcudart.so.*"

requirements:
  build:
    - ${{ compiler("c") }}
    - ${{ compiler("cxx") }}
    - ${{ stdlib("c") }}
    - ccache
    - make
    - pkg-config
    # For sources that come without a configure script.
    - autoconf 2.71.*
    - automake 1.16.*
    - libtool
  host:
    - cuda-version ${{ cuda_version }}.*
    - if: toolkit == "conda"
      then:
        - cuda-crt-dev_${{ target_platform }}
        - cuda-cudart-dev
        - cuda-driver-dev
        - cuda-nvml-dev
    - if: toolkit == "conda" and arm_variant_type != "none"
      then: arm-variant * ${{ arm_variant_type }}
    - if: rdma
      then: rdma-core
  run:
    - if: gpu and toolkit == "conda"
      then: cuda-cudart
  run_constraints:
    # A later CUDA 13 may be more than the driver serves, and is not what the tests ran on.
    # Beside a Jetson's own toolkit, conda-forge's few CUDA packages are for 12.9 or nothing.
    - if: gpu and (toolkit == "conda" or arm_variant_type != "tegra")
      then: cuda-version ${{ cuda_version }}.*
      else: cuda-version ${{ cuda_version | split(".") | first }}.*
    # All our other packages pin this one, so this is what lets users select a system.
    - mpiforge-system * ${{ system }}
  ignore_run_exports:
    from_package:
      - cuda-cudart-dev
      - cuda-nvml-dev
  run_exports:
    - ${{ pin_subpackage("ucx", exact=True) }}

tests:
  - script:
      content: bash tests/features.sh
      env:
        MACHINE: ${{ "aarch64" if aarch64 else "x86_64" }}
        GPU: ${{ "true" if gpu else "false" }}
        RDMA: ${{ "true" if rdma else "false" }}
    files:
      recipe:
        - tests/

about:
  homepage: https://openucx.org
  repository: https://github.com/openucx/ucx
  summary: Unified Communication X, with CUDA, threads and RDMA
  license: BSD-3-Clause
  license_file: LICENSE
