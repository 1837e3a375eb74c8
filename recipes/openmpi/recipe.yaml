package:
  name: openmpi
  version: ${{ openmpi_version }}

source:
  url: ${{ openmpi_url }}
  sha256: ${{ openmpi_sha256 }}
  # Each file gives its reason. Later series have another PRRTE.
  patches:
    - if: match(openmpi_version, "5.0.*")
      then:
        - patches/bind-to-named-cpus.patch
        - patches/fail-on-lost-daemon.patch
        - patches/forward-all-of-stdin.patch
        - patches/keep-to-subnets.patch
        - patches/listen-only-where-needed.patch
        - patches/name-opal-prefix.patch
        - patches/oversubscribe-only-if-needed.patch
        - patches/refuse-clashing-host-names.patch
        - patches/skip-private-bridges.patch
        - patches/spread-over-hosts.patch
        - patches/use-second-addresses.patch
    - if: match(openmpi_version, ">=5.0,<5.0.8")
      then: patches/rank-by-node-without-gaps.patch
    - if: match(openmpi_version, ">=5.0,<5.0.11")
      then: patches/order-atomics.patch

build:
  script:
    file: build.sh
    env:
      CUDA_TARGET: ${{ cuda_target }}
      SYSTEM_CUDA: ${{ cuda_home if toolkit == "system" else "none" }}
      CUDA_IPC: ${{ "true" if cuda_ipc else "false" }}
      BUNDLED_HWLOC: ${{ "true" if bundled_hwloc else "false" }}
      CCACHE_DIR: ${{ env.get("CCACHE_DIR", default=".ccache") }}
  dynamic_linking:
    # Only the CUDA components need the GPU driver, and they are loaded on demand.
    missing_dso_allowlist:
      - libcuda.so.*

requirements:
  build:
    - ${{ compiler("c") }}
    - ${{ compiler("cxx") }}
    - ${{ stdlib("c") }}
    - ccache
    - make
    - perl
    - pkg-config
  host:
    - ucx
    - cuda-version ${{ cuda_version }}.*
    - if: toolkit == "conda"
      then:
        - cuda-cudart-dev
        - cuda-driver-dev
    - if: toolkit == "conda" and arm_variant_type != "none"
      then: arm-variant * ${{ arm_variant_type }}
    # The bundled hwloc and libevent would overwrite conda's, which MKL installs.
    - libevent
    - if: not bundled_hwloc
      then: libhwloc 2.11.*
    - zlib
  run:
    - ${{ pin_compatible("ucx", exact=True) }}
    # hwloc 2 keeps its ABI. Its own narrow pin would clash with the one that PyTorch brings.
    - if: not bundled_hwloc
      then: ${{ pin_compatible("libhwloc", lower_bound="x.x", upper_bound="x") }}
    - mpi 1.0.* openmpi
  run_constraints:
    # This package carries its own PMIx and PRRTE.
    - libpmix <0.0a0
    - libprrte <0.0a0
    - if: bundled_hwloc
      then: libhwloc <0.0a0
  ignore_run_exports:
    from_package:
      - cuda-cudart-dev
      - libhwloc
      - ${{ compiler("cxx") }}
  run_exports:
    - ${{ pin_subpackage("openmpi", exact=True) }}

tests:
  - script: bash tests/features.sh
    files:
      recipe:
        - tests/
  - script:
      content: bash tests/two_ranks.sh
      env:
        # On a Jetson, Open MPI may be CUDA-aware when built and not when run.
        GPU_TEST: ${{ "gpu" if cuda_ipc else "gpu-if-aware" }}
    requirements:
      build:
        - ${{ compiler("c") }}
        - ${{ stdlib("c") }}
    files:
      recipe:
        - tests/

about:
  homepage: https://www.open-mpi.org
  repository: https://github.com/open-mpi/ompi
  summary: CUDA-aware Open MPI on UCX, with defaults that suit PyTorch
  license: BSD-3-Clause-Open-MPI
  license_file:
    - LICENSE
    - bundled-licenses/
