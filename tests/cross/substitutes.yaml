# A JetPack 6 target for a machine whose mirror has few Arm packages. Every record lists these
# keys under `inputs.variant`, and the wheel under `sources`.
matrix:
  - system: jp6
    provider: wheel
    cuda: 12.6
    python: 3.12
    torch: 2.9
    variant:
      # No rdma-core, libhwloc, numpy or tegra packages for Arm.
      rdma: false
      bundled_hwloc: true
      wheel_numpy: none
      arm_variant_type: none
      # PyPI's wheel is for the CPU, and carries its own libraries.
      wheel_libraries: false
