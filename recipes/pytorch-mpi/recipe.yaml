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
    - ${{ compiler("c") }}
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
    - scikit-build-core
  run:
    - python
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
