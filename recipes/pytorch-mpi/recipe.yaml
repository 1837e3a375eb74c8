package:
  name: pytorch-mpi
  version: ${{ pytorch_version }}

source:
  path: ../../backend

build:
  script:
    file: build.sh
    env:
      CCACHE_DIR: ${{ env.get("CCACHE_DIR", default=".ccache") }}

requirements:
  build:
    - ${{ compiler("cxx") }}
    - ${{ stdlib("c") }}
    - ccache
    - cmake
    - ninja
  host:
    - openmpi
    - pip
    - python
    - pytorch ==${{ pytorch_version }} ${{ pytorch_build }}
    - scikit-build-core >=0.10
    - zstd
    # It must be the one that PyTorch was built with, which conda-forge pins only from 2.9 on.
    - if: torch_provider == "conda-forge" and match(pytorch_version, "<2.9")
      then: pybind11 ==2.13.6
    # conda-forge's tegra and sbsa builds of PyTorch differ only in this.
    - if: gpu and arm_variant_type != "none"
      then: arm-variant * ${{ arm_variant_type }}
  run:
    - python
    - if: match(python, "<3.11")
      then: tomli
    - ${{ pin_compatible("openmpi", exact=True) }}
    # The extension uses PyTorch's C++ classes, which have no stable ABI.
    - ${{ pin_compatible("pytorch", exact=True) }}
  run_exports:
    - ${{ pin_subpackage("pytorch-mpi", exact=True) }}

tests:
  - script: bash tests/four_ranks.sh
    files:
      recipe:
        - tests/

about:
  summary: The mpi backend for torch.distributed
  license: BSD-3-Clause
  license_file: LICENSE

extra:
  memory_per_job: 1.5 GiB
