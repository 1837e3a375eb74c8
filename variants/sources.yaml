# Where each source comes from. docs/reference/variants.md describes this format.

sources:
  ucx:
    default: 1.22.0
    upstream:
      1.22.0:
        url: https://github.com/openucx/ucx/releases/download/v1.22.0/ucx-1.22.0.tar.gz
        sha256: 258941cddd14ca60d38c0d31b9b09ec1052c901086841011a498da8b55a3cb24
      1.20.1:
        url: https://github.com/openucx/ucx/releases/download/v1.20.1/ucx-1.20.1.tar.gz
        sha256: 545c419a7b5e04643cb8bff5a19b3b5071a8f8f0605f1e8efb36f8f3d7bfb9d3
    debian:
      version: 1.13.1
      file: pool/main/u/ucx/ucx_1.13.1.orig.tar.xz
      sha256: 1a88e09ca1b406c046a469c2ae271d2c330050b5664c0bcd9890e26c6ef09f3c
      exclude:
        - match: {cuda: ">=13"}
          reason: CUDA 13 needs UCX 1.19 or later.

  openmpi:
    default: 5.0.11
    upstream:
      5.0.11:
        url: https://download.open-mpi.org/release/open-mpi/v5.0/openmpi-5.0.11.tar.bz2
        sha256: e668a3c4acd50c41dc204c8a6dd98a611e0f26af89cf677577fa9be8a2698003
      5.0.8:
        url: https://download.open-mpi.org/release/open-mpi/v5.0/openmpi-5.0.8.tar.bz2
        sha256: 53131e1a57e7270f645707f8b0b65ba56048f5b5ac3f68faabed3eb0d710e449
    debian:
      version: 5.0.7
      file: pool/main/o/openmpi/openmpi_5.0.7.orig.tar.xz
      sha256: 97f10c04e9b9a1771db3fd005009e4c07afa3ce739f940e41eb0fc7397cb9473

  pytorch:
    match: {provider: [source, wheel]}
    by_target:
      - match: {provider: source, torch: 2.6}
        version: 2.6.0
        url: https://github.com/pytorch/pytorch/releases/download/v2.6.0/pytorch-v2.6.0.tar.gz
        sha256: 3005690eb7b083c443a38c7657938af63902f524ad87a6c83f1aca38c77e3b57
      - match: {provider: source, torch: 2.8}
        version: 2.8.0
        url: https://github.com/pytorch/pytorch/releases/download/v2.8.0/pytorch-v2.8.0.tar.gz
        sha256: c70a2c9488f6f6e8af5982a10d1cc2c37b7df5e6506d839daa5d5e250953d7b5
      - match: {provider: source, torch: 2.10}
        version: 2.10.0
        url: https://github.com/pytorch/pytorch/releases/download/v2.10.0/pytorch-v2.10.0.tar.gz
        sha256: fa8ccbe87f83f48735505371c1c313b4aa6db400b0ae4f8a02844d1e150c695f
      - match: {provider: source, torch: 2.13}
        version: 2.13.0
        url: https://github.com/pytorch/pytorch/releases/download/v2.13.0/pytorch-v2.13.0.tar.gz
        sha256: 66614a19060f69cfd63cd0295f65a1241bd15df2fa65c60ae51066c11c2ce812
      - match: {provider: wheel, id: jp6-cu126-py310-torch2.8}
        version: 2.8.0
        url: https://pypi.jetson-ai-lab.io/jp6/cu126/+f/62a/1beee9f2f1470/torch-2.8.0-cp310-cp310-linux_aarch64.whl
        sha256: 62a1beee9f2f147076a974d2942c90060c12771c94740830327cae705b2595fc
      - match: {provider: wheel, id: jp6-cu126-py310-torch2.10}
        version: 2.10.0
        url: https://pypi.jetson-ai-lab.io/jp6/cu126/+f/37d/7e156cfb4a646/torch-2.10.0-cp310-cp310-linux_aarch64.whl
        sha256: 37d7e156cfb4a646c4d7347597727db1529d184108f703324dfff1842cec094e
      - match: {provider: wheel, id: [jp7-cu130-py312-torch2.9, spark-cu130-py312-torch2.9]}
        version: 2.9.0
        url: https://pypi.jetson-ai-lab.io/sbsa/cu130/+f/d03/870b7c360cc90/torch-2.9.0-cp312-cp312-linux_aarch64.whl
        sha256: d03870b7c360cc90c5c12f77650ab47cdf81a76338b292873d164b197cb1a23e
