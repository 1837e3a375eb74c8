# The build matrix. docs/reference/variants.md describes this format and each variant key.

channels: [conda-forge]

variant:
  c_compiler: gcc
  c_compiler_version: 14
  cxx_compiler: gxx
  cxx_compiler_version: 14
  c_stdlib: sysroot
  c_stdlib_version: 2.28
  # What the oldest supported distributions have. rdma-core needs this glibc.
  glibc: 2.28
  glibcxx: 3.4.25
  cxxabi: 1.3.11
  toolkit: conda
  cuda_home: /usr/local/cuda
  cuda_ipc: true
  exact_gpu_code: false
  arm_variant_type: none
  rdma: true
  bundled_hwloc: false
  wheel_libraries: true
  wheel_cuda_libraries: true
  wheel_numpy: ">=1.26"
  nccl: false
  pytorch_flags: none
  # qemu cannot read another process's memory, nor follow UCX's patching of the C library.
  emulator_environment: OMPI_MCA_smsc=^cma UCX_TLS=^cma UCX_MEM_EVENTS=no

labels:
  cuda_version: cu
  python: py

providers:
  conda-forge:
    links: [pytorch]
  wheel:
  # It takes hours.
  source:
    on_request: true

systems:
  x86cpu:
    platform: linux-64
    variant: {cuda_target: x86_64-linux, blas: mkl}
  x86gpu:
    platform: linux-64
    gpu_archs: [7.5, 8.0, 8.6, 9.0, 10.0, 12.0]
    # Driver 525, the oldest that runs CUDA 12.
    variant: {cuda_target: x86_64-linux, blas: mkl, driver_ptx: 8.0, nccl: true}
  armcpu:
    platform: linux-aarch64
    variant: {cuda_target: sbsa-linux, arm_variant_type: sbsa, blas: openblas}
  armgpu:
    platform: linux-aarch64
    gpu_archs: [7.5, 8.0, 8.6, 9.0, 10.0, 12.0]
    variant: {cuda_target: sbsa-linux, arm_variant_type: sbsa, blas: openblas, driver_ptx: 8.0, nccl: true}
  jp5:
    platform: linux-aarch64
    gpu_archs: [7.2, 8.7]
    variant:
      <<: &tegra
        cuda_target: aarch64-linux
        arm_variant_type: tegra
        blas: openblas
        cuda_ipc: false
        exact_gpu_code: true
      glibc: 2.31
      glibcxx: 3.4.28
      cxxabi: 1.3.12
      driver_ptx: 8.2
      # conda-forge's tegra packages need a newer glibc.
      arm_variant_type: none
      wheel_cuda_libraries: false
  jp6:
    platform: linux-aarch64
    gpu_archs: [8.7]
    variant:
      <<: *tegra
      c_stdlib_version: 2.34
      glibc: 2.35
      glibcxx: 3.4.30
      cxxabi: 1.3.13
      driver_ptx: 8.5
  jp7:
    platform: linux-aarch64
    gpu_archs: [8.7, 11.0]
    variant:
      <<: &sbsa
        cuda_target: sbsa-linux
        arm_variant_type: sbsa
        blas: openblas
        c_stdlib_version: 2.34
        glibc: 2.39
        glibcxx: 3.4.33
        cxxabi: 1.3.15
        driver_ptx: 9.0
      cuda_ipc: false
  spark:
    platform: linux-aarch64
    gpu_archs: [12.1]
    variant: {<<: *sbsa, nccl: true}

matrix:
  - system: x86cpu
    cuda: 12.9
    python: &pythons [3.10, 3.11, 3.12, 3.13]
    torch: [2.10, 2.13]
  - {system: x86cpu, cuda: 12.9, python: 3.13, torch: 2.14}
  - {system: x86gpu, cuda: [12.9, 13.0], python: *pythons, torch: [2.10, 2.13]}
  - {system: armcpu, cuda: 12.9, python: *pythons, torch: [2.10, 2.13]}
  - {system: armgpu, cuda: [12.9, 13.0], python: *pythons, torch: 2.13}
  - {system: [jp5, jp6], cuda: 12.9, python: *pythons, torch: [2.10, 2.13]}
  - {system: [jp7, spark], cuda: 13.0, python: *pythons, torch: 2.13}
  - {system: spark, cuda: 13.0, python: *pythons, torch: 2.10}
  # JetPack 7.2, which is the first for Orin, has this CUDA.
  - {system: jp7, cuda: 13.2, python: *pythons, torch: 2.13}
  # Before 2.13, conda-forge's CUDA 13 builds have no code for Orin.
  - {system: jp7, cuda: 13.0, python: *pythons, torch: 2.10, gpu_archs: [11.0]}

  - {provider: wheel, system: jp5, cuda: 12.2, python: *pythons, torch: 2.6}
  - {provider: wheel, system: jp6, cuda: 12.6, python: 3.10, torch: [2.8, 2.10]}
  # The common container, which is Ubuntu 24.04.
  - provider: wheel
    system: jp6
    cuda: 12.8
    python: 3.12
    torch: [2.7, 2.8]
    variant: &ubuntu24 {glibc: 2.39, glibcxx: 3.4.33, cxxabi: 1.3.15}
  - {provider: wheel, system: spark, cuda: 13.0, python: 3.12, torch: 2.9}
  - {provider: wheel, system: jp7, cuda: 13.0, python: 3.12, torch: 2.9, gpu_archs: [11.0]}
  - {provider: wheel, system: spark, cuda: 13.0, python: 3.12, torch: [2.15, 2.16]}
  - {provider: wheel, system: jp7, cuda: 13.2, python: 3.12, torch: [2.12, 2.13, 2.14, 2.15, 2.16]}
  - {provider: wheel, system: [armcpu, x86cpu], cuda: 12.9, python: *pythons, torch: 2.9}
  # From 2.15 on, PyTorch needs Python 3.11.
  - {provider: wheel, system: [armcpu, x86cpu], cuda: 12.9, python: [3.11, 3.12, 3.13], torch: [2.15, 2.16]}

  - {provider: source, system: [x86cpu, armcpu], cuda: 12.9, python: *pythons, torch: [2.6, 2.8, 2.10, 2.13]}
  - {provider: source, system: x86gpu, cuda: [12.9, 13.0], python: *pythons, torch: [2.10, 2.13]}
  - {provider: source, system: jp5, cuda: 12.2, python: *pythons, torch: 2.6}
  - {provider: source, system: jp6, cuda: 12.6, python: *pythons, torch: [2.6, 2.8, 2.10]}
  - {provider: source, system: jp6, cuda: 12.9, python: *pythons, torch: [2.10, 2.13]}
  - {provider: source, system: jp6, cuda: 12.8, python: 3.12, torch: 2.8, variant: *ubuntu24}
  - {provider: source, system: [jp7, spark], cuda: 13.0, python: *pythons, torch: [2.10, 2.13]}

rules:
  - {match: {torch: 2.6}, variant: {pytorch_version: 2.6.0}}
  - {match: {torch: 2.7}, variant: {pytorch_version: 2.7.1}}
  - {match: {torch: 2.8}, variant: {pytorch_version: 2.8.0}}
  - {match: {torch: 2.9}, variant: {pytorch_version: 2.9.1}}
  - {match: {torch: 2.10}, variant: {pytorch_version: 2.10.0}}
  - {match: {torch: 2.12}, variant: {pytorch_version: 2.12.1}}
  - {match: {torch: 2.13}, variant: {pytorch_version: 2.13.0}}
  - {match: {torch: 2.14}, variant: {pytorch_version: 2.14.1}}
  - {match: {torch: 2.15}, variant: {pytorch_version: 2.15.0}}
  - {match: {torch: 2.16}, variant: {pytorch_version: 2.16.0}}

  # conda-forge's build strings start with the CUDA version and the BLAS; "generic" is OpenBLAS.
  - {match: {system: x86cpu}, variant: {pytorch_build: cpu_mkl_*}}
  - {match: {system: armcpu}, variant: {pytorch_build: cpu_generic_*}}
  - {match: {system: x86gpu, cuda: 12.9}, variant: {pytorch_build: cuda129_mkl_*}}
  - {match: {system: x86gpu, cuda: 13.0}, variant: {pytorch_build: cuda130_mkl_*, driver_ptx: 9.0}}
  - {match: {system: [jp5, jp6, armgpu], cuda: 12.9}, variant: {pytorch_build: cuda129_generic_*}}
  - {match: {system: armgpu, cuda: 13.0}, variant: {pytorch_build: cuda130_generic_*, driver_ptx: 9.0}}
  # It runs on every later CUDA 13.
  - {match: {system: [jp7, spark], cuda: "13.*"}, variant: {pytorch_build: cuda130_generic_*}}
  - {match: {system: jp7, cuda: 13.2}, variant: {driver_ptx: 9.2}}

  - {match: {provider: [source, wheel]}, variant: {pytorch_build: "*"}}
  # conda-forge's toolkit for Jetson boards is 12.9 only.
  - {match: {provider: source, system: [jp5, jp6], cuda: "<12.9"}, variant: {toolkit: system}}
  # GCC 14.2 and 14.3 crash on the Arm vector code of these releases.
  - match: {provider: source, platform: linux-aarch64, torch: "<2.13"}
    variant: {c_compiler_version: 13, cxx_compiler_version: 13}
  # The newest GCC that each nvcc accepts.
  - match: {provider: source, cuda: "<12.8"}
    variant: {c_compiler_version: 13, cxx_compiler_version: 13}
  - match: {provider: source, cuda: "<12.4"}
    variant: {c_compiler_version: 12, cxx_compiler_version: 12}

  # Vendors link their wheels against the board's own toolkit.
  - {match: {provider: wheel, system: [jp*, spark]}, variant: {toolkit: system}}
  - {match: {provider: wheel, system: [jp7, spark]}, variant: {blas: nvpl}}
  - {match: {provider: wheel, system: "*cpu"}, variant: {wheel_libraries: false}}
  # A wheel built on NumPy 1 fails on NumPy 2, and one built on 2 accepts 1.26.
  - match: {provider: wheel, system: [jp5, jp6], python: "<3.13"}
    variant: {wheel_numpy: ">=1.26,<2"}

exclude:
  - match: {torch: "<2.6"}
    reason: The backend needs PyTorch 2.6 or later.
  - match: {python: "<3.10"}
    reason: The backend needs Python 3.10 or later.
  - match: {system: jp5, provider: conda-forge}
    reason: conda-forge's Jetson packages need glibc 2.34, and JetPack 5 has 2.31.
  - match: {system: jp5, cuda: ["<11.8", ">12.2"]}
    reason: PyTorch 2.6 needs CUDA 11.8, and JetPack 5 runs nothing after 12.2.
  - match: {system: jp6, cuda: ">=13"}
    reason: CUDA 13 needs JetPack 7.
  - match: {system: [jp7, spark], cuda: "<13"}
    reason: JetPack 7 and DGX Spark come with CUDA 13.
