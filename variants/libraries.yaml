# Who provides which shared library, for `mpiforge audit`. All names are globs.
# A list may hold other lists, so that an alias can stand in it.

libraries:
  # Every Linux distribution.
  system:
    [ld-linux*, libc.so.6, libm.so.6, libmvec.so.1, libdl.so.2, libpthread.so.0, librt.so.1,
     libutil.so.1, libresolv.so.2, libanl.so.1, libgcc_s.so.1, libstdc++.so.6, libz.so.1]
  # The GPU driver. No package may ship these.
  driver: [libcuda.so*, libnvidia-ml.so*]
  # A system's CUDA toolkit and cuDNN, for targets with `toolkit: system`.
  toolkit:
    - &cuda
      [libcudart.so*, libcublas*, libcufft*, libcurand.so*, libcusolver*, libcusparse.so*,
       libcufile*, libcupti.so*, libnvrtc*, libnvJitLink.so*]
    - [libcudnn*, libnvToolsExt.so*]
  # A wheel's requirements.
  wheels:
    torch: [libtorch*, libc10*, libshm.so]
    nvidia-cuda-runtime*: [libcudart.so*]
    nvidia-cuda-cupti*: [libcupti.so*]
    nvidia-cuda-nvrtc*: [libnvrtc*]
    nvidia-cublas*: [libcublas*]
    nvidia-cudnn*: [libcudnn*]
    nvidia-cudss*: [libcudss*]
    nvidia-cufft*: [libcufft*]
    nvidia-cufile*: [libcufile*]
    nvidia-curand*: [libcurand.so*]
    nvidia-cusolver*: [libcusolver*]
    nvidia-cusparse: [libcusparse.so*]
    nvidia-cusparse-cu*: [libcusparse.so*]
    nvidia-cusparselt*: [libcusparseLt.so*]
    nvidia-nccl*: [libnccl.so*]
    nvidia-nvjitlink*: [libnvJitLink.so*]
    nvidia-nvshmem*: [libnvshmem*]
    nvidia-nvtx*: [libnvToolsExt.so*]
    cuda-toolkit: *cuda
  # Folders that a library's search path may name.
  folders: [/lib*, /usr/lib*, /usr/local/lib*, /usr/local/cuda*, /opt/nvidia/*]
