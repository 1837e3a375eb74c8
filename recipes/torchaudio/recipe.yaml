# conda-forge's torchaudio pins one version of PyTorch and has no build for Jetson boards. PyPI's
# loads only beside CUDA 13. Without its compiled operators, it works with every target's PyTorch.
package:
  name: torchaudio
  version: 2.11.1

build:
  noarch: python
  script:
    file: build.sh
    env:
      WHEEL_SHA256: 0173b5b51e1368aa88de3cbe4e98508b5e9df4d8d59356c4e1fbc830c96191ef
    # A mirror's address may hold a password.
    secrets: [PIP_INDEX_URL]

requirements:
  host:
    - pip
    - python
  run:
    - python >=3.10
    - numpy
    - pytorch-mpi

tests:
  - script: python tests/features.py
    files:
      recipe:
        - tests/

about:
  homepage: https://github.com/pytorch/audio
  summary: torchaudio for any PyTorch, without its compiled operators
  license: BSD-2-Clause
  license_file: LICENSE

extra:
  optional: true
