# How machines are recognised, and which target each gets.
# docs/reference/variants.md describes this format.

hardware:
  boards:
    thor: {family: jetson, gpu_arch: 11.0, l4t: [38, 39], names: ["nvidia,tegra264", "*Jetson*Thor*"]}
    orin: {family: jetson, gpu_arch: 8.7, l4t: [35, 36, 39], names: ["nvidia,tegra234", "*Jetson*Orin*"]}
    xavier: {family: jetson, gpu_arch: 7.2, l4t: [32, 35], names: ["nvidia,tegra194", "*Jetson*Xavier*"]}
    tx2: {family: jetson, gpu_arch: 6.2, l4t: 32, names: ["nvidia,tegra186"]}
    nano: {family: jetson, gpu_arch: 5.3, l4t: 32, names: ["nvidia,tegra210"]}
    gb10:
      family: spark
      gpu_arch: 12.1
      names: ["10de:2e12", "*DGX?Spark*", GX10, MS-C931, "*GB10*"]

  # L4T release: JetPack release.
  jetpacks:
    32.7.1: 4.6.1
    35.1.0: 5.0.2
    35.2.1: 5.1
    35.3.1: 5.1.1
    35.4.1: 5.1.2
    35.5.0: 5.1.3
    35.6.0: 5.1.4
    35.6.2: 5.1.5
    36.2.0: 6.0
    36.3.0: 6.0
    36.4.0: 6.1
    36.4.3: 6.2
    36.4.4: 6.2.1
    36.4.7: 6.2.1
    36.5.0: 6.2.2
    36.5.2: 6.2.3
    38.2.0: 7.0
    38.2.1: 7.0
    38.4.0: 7.1
    39.2.0: 7.2
    39.2.1: 7.2.1

# The first entry that matches decides.
choose:
  - match: {family: x86, gpu: false}
    target: x86cpu-cu129-py312-torch2.13
    reason: An x86 machine without an NVIDIA driver.
  - match: {family: x86, gpu_driver: "<525"}
    reason: CUDA 12 needs NVIDIA driver 525 or later. Upgrade it, or take an x86cpu target.
  - match: {family: x86}
    target: x86gpu-cu129-py312-torch2.13
    reason: An x86 machine with an NVIDIA driver.
  - match: {family: spark}
    target: spark-cu130-py312-torch2.13
    reason: A GB10 machine.
  - match: {l4t: "<35"}
    reason: JetPack 4 and earlier are not supported, since PyTorch 2 needs a newer CUDA than theirs.
  - match: {l4t: "35.*"}
    reason: >-
      Nobody prebuilds PyTorch 2.6 for JetPack 5. With the CUDA 12.2 upgrade, pass
      --target jp5-cu122-py310-torch2.6, and either --torch-from source, which takes hours, or
      --source pytorch=FILE.whl with a wheel of your own.
  - match: {l4t: "36.*"}
    target: jp6-cu129-py312-torch2.10
    reason: JetPack 6, with conda-forge's PyTorch and CUDA for Orin.
  - match: {l4t: "38.*"}
    target: jp7-cu130-py312-torch2.13
    reason: JetPack 7.0 or 7.1, with conda-forge's PyTorch and CUDA for Thor.
  - match: {l4t: "39.*"}
    target: jp7-cu132-py312-torch2.13
    reason: JetPack 7.2, with conda-forge's PyTorch and CUDA for Thor and Orin.
  - match: {l4t: "*"}
    reason: >-
      This L4T series is not known. If it runs the programs of JetPack 7.2,
      pass --target jp7-cu132-py312-torch2.13.
  - match: {family: jetson}
    reason: &unknown_jetpack >-
      This is a Jetson, but its files do not tell its JetPack release. Pass
      --target jp6-cu129-py312-torch2.10 on JetPack 6, --target jp7-cu130-py312-torch2.13 on 7.0 and
      7.1, or --target jp7-cu132-py312-torch2.13 on 7.2.
  # A container can hide the files that name a board. Its GPU and its driver still tell.
  - match: {machine: aarch64, gpu_arch: 12.1}
    target: spark-cu130-py312-torch2.13
    reason: An Arm machine with a GB10's GPU.
  - match: {machine: aarch64, gpu_arch: [7.2, 8.7, 11.0]}
    reason: *unknown_jetpack
  - match: {machine: aarch64, gpu_driver: "540.*"}
    reason: *unknown_jetpack
  - match: {machine: aarch64, gpu_driver: "<525"}
    reason: CUDA 12 needs NVIDIA driver 525 or later. Upgrade it, or take an armcpu target.
  - match: {machine: aarch64, gpu: true}
    target: armgpu-cu129-py312-torch2.13
    reason: An Arm machine with an NVIDIA driver that is neither a Jetson nor a GB10.
  - match: {machine: aarch64, container: true, cuda_toolkit: "*"}
    reason: >-
      This container has CUDA and hides its board. Start it with --runtime nvidia,
      or pass --target with the board's target.
  - match: {machine: aarch64}
    target: armcpu-cu129-py312-torch2.13
    reason: An Arm machine without an NVIDIA GPU.
