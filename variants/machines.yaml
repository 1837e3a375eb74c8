# How machines are recognised, and which target each gets. docs/variants.md describes this format.

hardware:
  boards:
    thor: {family: jetson, gpu_arch: 11.0, names: ["nvidia,tegra264", "*Jetson*Thor*"]}
    orin: {family: jetson, gpu_arch: 8.7, names: ["nvidia,tegra234", "*Jetson*Orin*"]}
    xavier: {family: jetson, gpu_arch: 7.2, names: ["nvidia,tegra194", "*Jetson*Xavier*"]}
    tx2: {family: jetson, gpu_arch: 6.2, names: ["nvidia,tegra186"]}
    nano: {family: jetson, gpu_arch: 5.3, names: ["nvidia,tegra210"]}
    gb10:
      family: spark
      gpu_arch: 12.1
      names: ["10de:2e12", "*DGX?Spark*", GX10, MS-C931, "*GB10*"]

  # L4T release: JetPack release.
  jetpacks:
    32.7.1: 4.6.1
    35.4.1: 5.1.2
    36.3.0: 6.0
    36.4.0: 6.1
    36.4.3: 6.2
    36.4.4: 6.2.1
    36.4.7: 6.2.1
    36.5.0: 6.2.2
    36.5.2: 6.2.3
    38.2.0: 7.0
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
  - match: {l4t: "<35"}
    reason: JetPack 4 and earlier are not supported, since PyTorch 2 needs a newer CUDA than theirs.
  - match: {machine: aarch64}
    reason: There is no built-in target for Arm machines.
