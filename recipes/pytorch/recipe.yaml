# The `source` provider compiles PyTorch. The `wheel` provider repacks a vendor's wheel, with what
# it needs declared.
context:
  compiled: ${{ torch_provider == "source" }}
  with_cuda: ${{ torch_provider == "source" and gpu }}
  with_nccl: ${{ torch_provider == "source" and gpu and nccl }}
  conda_cuda: ${{ torch_provider == "source" and gpu and toolkit == "conda" }}
  system_cuda: ${{ torch_provider == "source" and gpu and toolkit == "system" }}
  own_flags: ${{ pytorch_flags if torch_provider == "source" else "none" }}

package:
  name: pytorch
  version: ${{ pytorch_version }}

source:
  - if: torch_provider in ["source", "wheel"]
    then:
      url: ${{ pytorch_url }}
      sha256: ${{ pytorch_sha256 }}

build:
  skip: torch_provider not in ["source", "wheel"]
  script:
    file: build.sh
    env:
      PROVIDER: ${{ torch_provider }}
      MACHINE: ${{ "aarch64" if aarch64 else "x86_64" }}
      TORCH_SERIES: ${{ torch_series }}
      CUDA_TARGET: ${{ cuda_target if with_cuda else "none" }}
      SYSTEM_CUDA: ${{ cuda_home if system_cuda else "none" }}
      CCACHE_DIR: ${{ env.get("CCACHE_DIR", default=".ccache") }}
      # The user's flags, which replace any of those below.
      OWN_FLAGS: ${{ own_flags }}

      BLAS: ${{ "MKL" if blas == "mkl" else "NVPL" if blas == "nvpl" else "OpenBLAS" }}
      BUILD_TEST: "0"
      TORCH_CUDA_ARCH_LIST: ${{ gpu_archs if with_cuda else "none" }}
      USE_CUDA: ${{ "1" if with_cuda else "0" }}
      USE_CUDNN: ${{ "1" if with_cuda else "0" }}
      USE_DISTRIBUTED: "1"
      USE_GLOO: "1"
      # Intel's profiler hooks ask for an executable stack, which glibc 2.41 refuses.
      USE_ITT: "0"
      USE_MPI: "1"
      USE_NCCL: ${{ "1" if with_nccl else "0" }}
      # Otherwise the build downloads NCCL.
      USE_SYSTEM_NCCL: ${{ "1" if with_nccl else "0" }}
      # The linker puts the hottest code together, which Arm's large cores gain from.
      USE_PRIORITIZED_TEXT_FOR_LD: ${{ "1" if aarch64 else "0" }}
      # Each of these is taken wherever configure comes across it, and no package would provide it.
      USE_CUDSS: "0"
      USE_CUFILE: "0"
      USE_CUSPARSELT: "0"
      USE_MAGMA: "0"
      USE_NUMA: "0"
      USE_NVSHMEM: "0"
      USE_ROCM: "0"
      USE_XPU: "0"
  python:
    entry_points:
      - torchrun = torch.distributed.run:main

requirements:
  build:
    - packaging
    - patchelf
    - python
    - if: compiled
      then:
        - ${{ compiler("c") }}
        - ${{ compiler("cxx") }}
        - ${{ stdlib("c") }}
        - ccache
        # CMake 4 refuses several of PyTorch's bundled projects.
        - cmake >=3.27,<4
        - libgomp
        - make
        - ninja
  host:
    - python
    - if: compiled
      then:
        - openmpi
        # Configure prefers this OpenMP to GCC's, and BLAS brings it along.
        - llvm-openmp
        - numpy >=2
        - packaging
        - python-build
        - pyyaml
        - requests
        - setuptools >=77,<80
        - six
        - typing_extensions
        - wheel
    - if: compiled and blas == "mkl"
      then: mkl-devel
    - if: compiled and blas == "nvpl"
      then: [libnvpl-blas-dev, libnvpl-lapack-dev]
    - if: compiled and blas == "openblas"
      then: [openblas * openmp_*, libopenblas * openmp_*]
    - if: '"USE_SYSTEM_SLEEF=1" in own_flags'
      then: sleef
    # nvcc is here and not under `build`, since PyTorch wants the whole toolkit in one folder.
    - if: conda_cuda
      then:
        - cuda-version ${{ cuda_version }}.*
        - cuda-cudart-dev
        - cuda-cupti-dev
        - cuda-driver-dev
        - cuda-nvcc-impl
        - cuda-nvml-dev
        - cuda-nvrtc-dev
        - cuda-nvtx-dev
        - cuda-profiler-api
        - cudnn
        - libcudnn-dev
        - libcublas-dev
        - libcufft-dev
        - libcurand-dev
        - libcusolver-dev
        - libcusparse-dev
    - if: with_nccl
      then: nccl
    - if: conda_cuda and arm_variant_type != "none"
      then: arm-variant * ${{ arm_variant_type }}
  run:
    - __glibc >=${{ glibc }}
    - python
    - filelock
    - fsspec
    - jinja2
    - networkx
    - setuptools
    - if: compiled and torch_series == "2.6"
      then: sympy 1.13.1.*
      else: sympy >=1.13.3
    - typing_extensions >=4.10
    - if: compiled
      then:
        - ${{ pin_compatible("openmpi", exact=True) }}
        # Makes libgomp the same library, so that a process has one OpenMP.
        - _openmp_mutex * *_llvm
    - if: not compiled and wheel_numpy != "none"
      then: numpy ${{ wheel_numpy }}
    # Vendors' wheels link these without saying so. The system's toolkit has the rest of CUDA.
    - if: not compiled and wheel_libraries
      then:
        - libgomp
        - libnuma
        - if: blas == "nvpl"
          then: [libnvpl-blas0, libnvpl-lapack0]
          else: libopenblas
    - if: not compiled and wheel_libraries and wheel_cuda_libraries
      then:
        # As recipes/ucx has it.
        - cuda-version ${{ cuda_version | split(".") | first if arm_variant_type == "tegra" else cuda_version }}.*
        - cusparselt
        - libcudss
        - if: arm_variant_type != "none"
          then: arm-variant * ${{ arm_variant_type }}
  run_constraints:
    # conda-forge keeps PyTorch's libraries in this package, and ours has its own.
    - libtorch <0.0a0
    - mpiforge-system * ${{ system }}
  run_exports:
    - ${{ pin_subpackage("pytorch", exact=True) }}

tests:
  - script: python tests/works.py
    files:
      recipe:
        - tests/
  - if: compiled
    then:
      script: bash tests/own_backend.sh
      files:
        recipe:
          - tests/

about:
  homepage: https://pytorch.org
  summary: PyTorch, ${{ "with its own MPI backend" if compiled else "repacked from a vendor's wheel" }}
  license: BSD-3-Clause
  license_file: wheel-licenses/

# The driver checks these before it compiles anything.
extra:
  cross_builds: ${{ not compiled }}
  memory_per_job: ${{ "5 GiB" if with_cuda else "2 GiB" if compiled else "" }}
  memory: ${{ "7 GiB" if with_cuda else "4 GiB" if compiled else "" }}
  disk: ${{ "40 GiB" if with_cuda else "15 GiB" if compiled else "" }}
  system_files:
    nvcc: ${{ cuda_home ~ "/bin/nvcc" if system_cuda else "" }}
    cuDNN: ${{ cuda_home ~ "/include/cudnn.h /usr/include/cudnn.h /usr/include/*/cudnn.h" if system_cuda else "" }}
