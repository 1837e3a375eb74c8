#!/bin/bash
# The emulated machine's first process. When it ends, it powers the machine off.
set -euo pipefail

export HOME=/root PREFIX=$WORK/prefix
export PATH=$PREFIX/bin:/usr/sbin:/usr/bin:/sbin:/bin
mount -t proc proc /proc
trap 'echo o >/proc/sysrq-trigger; sleep 60' EXIT
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
ln -s /proc/self/fd /dev/fd
mkdir -p /dev/shm /dev/pts "$WORK"
mount -t tmpfs tmpfs /dev/shm
mount -t devpts devpts /dev/pts
modprobe --all 9p 9pnet_virtio virtio_pci dummy crc32_generic rdma_rxe rdma_ucm
mount -t 9p -o trans=virtio,cache=loose,msize=512000,ro work "$WORK"
echo root:x:0:0::/root:/bin/bash >/etc/passwd
echo board >/proc/sys/kernel/hostname
echo 127.0.0.1 localhost board >/etc/hosts
ip link set lo up
# Soft-RoCE, which is the kernel's RDMA over any Ethernet port.
ip link add eth0 up type dummy
ip address add 10.77.0.1/24 dev eth0
rdma link add rxe0 type rxe netdev eth0
ulimit -l unlimited
uname -srm

# in_recipe PACKAGE COMMAND...
in_recipe() (
  echo "$*"
  PKG_VERSION=$(<"$WORK/sources/$1/.version") && export PKG_VERSION
  cd "/recipes/$1"
  "${@:2}"
)

export MACHINE=aarch64 GPU=true RDMA=true GPU_TEST=gpu-if-aware
# Packaging would have made the libraries' search paths relative, which this linker needs.
export CC="$WORK/compilers/bin/aarch64-conda-linux-gnu-cc -Wl,-rpath-link,$PREFIX/lib"
in_recipe ucx bash tests/features.sh
in_recipe openmpi bash tests/features.sh
in_recipe openmpi bash tests/two_ranks.sh
in_recipe pytorch-mpi bash tests/four_ranks.sh
# Without the backend's own queues, and with no other transport, these bytes must take RDMA.
PYTORCH_MPI_SHARED_MEMORY=0 UCX_TLS=rc,self UCX_NET_DEVICES=rxe0:1 in_recipe pytorch-mpi \
  mpirun --allow-run-as-root --timeout 600 -n 4 --mca pml ucx python tests/all_reduce.py 4 cpu
cd /tmp
pytorch-mpi doctor --timeout 600
echo "all tests have passed"
