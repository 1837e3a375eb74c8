# The `wheel` provider: a vendor's wheel as a conda package, with what it needs declared.
package:
  name: pytorch
  version: ${{ pytorch_version }}

source:
  - if: torch_provider == "wheel"
    then:
      url: ${{ pytorch_url }}
      sha256: ${{ pytorch_sha256 }}

build:
  skip: torch_provider != "wheel"
  script:
    content: '"$BUILD_PREFIX/bin/python" "$RECIPE_DIR/repack.py"'
    env:
      MACHINE: ${{ "aarch64" if aarch64 else "x86_64" }}
      TORCH_SERIES: ${{ torch_series }}
  python:
    entry_points:
      - torchrun = torch.distributed.run:main

requirements:
  build:
    - packaging
    - patchelf
    - python
  host:
    - python
  run:
    - __glibc >=${{ glibc }}
    - python
    - filelock
    - fsspec
    - jinja2
    - networkx
    - setuptools
    - sympy >=1.13.3
    - typing_extensions >=4.10
    - if: wheel_numpy != "none"
      then: numpy ${{ wheel_numpy }}
    # Vendors' wheels link these without saying so. The system's toolkit has the rest of CUDA.
    - if: wheel_libraries
      then:
        - libgomp
        - libnuma
        - if: blas == "nvpl"
          then: [libnvpl-blas0, libnvpl-lapack0]
          else: libopenblas
    - if: wheel_libraries and wheel_cuda_libraries
      then:
        - cuda-version ${{ cuda_version | split(".") | first }}.*
        - cusparselt
        - libcudss
        - if: arm_variant_type != "none"
          then: arm-variant * ${{ arm_variant_type }}
  run_constraints:
    # conda-forge keeps PyTorch's libraries in this package, and the wheel has its own.
    - libtorch <0.0a0
    - mpiforge-system * ${{ system }}
  run_exports:
    - ${{ pin_subpackage("pytorch", exact=True) }}

tests:
  - script: python tests/works.py
    files:
      recipe:
        - tests/

about:
  homepage: https://pytorch.org
  summary: PyTorch, repacked from a vendor's wheel
  license: BSD-3-Clause
  license_file: wheel-licenses/
