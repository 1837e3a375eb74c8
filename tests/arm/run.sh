#!/usr/bin/env bash
# Builds UCX, Open MPI and the backend as a board does, with an Arm compiler that qemu runs, and
# tests them under an Arm kernel. Arguments go to the driver, which chooses the sources.
# A second run goes on after the last step that passed. Delete build/arm to start anew.
set -euo pipefail

# In a namespace of our own, Arm programs start like any other.
if [[ -z ${EMULATING-} ]]; then
  EMULATING=1 exec unshare --user --map-root-user --mount bash "$0" "$@"
fi
mount -t binfmt_misc binfmt_misc /proc/sys/fs/binfmt_misc
cat /usr/lib/binfmt.d/qemu-aarch64.conf >/proc/sys/fs/binfmt_misc/register

here=$(realpath "$(dirname "$0")")
recipes=$(realpath "$here/../../recipes")
work=$(realpath -m "${ARM_FOLDER:-build/arm}")
options=("--work=$work" --target jp6-cu126-py312-torch2.9 --variants "$here/../cross/substitutes.yaml" "$@")
root=$work/root
export PREFIX=$work/prefix
# An Orin's cores have the same instructions as this one.
export QEMU_LD_PREFIX=$root QEMU_CPU=cortex-a76

debian() {
  local packages=(
    bash coreutils dash findutils grep iproute2 kmod libc-bin mawk mount procps sed util-linux
    linux-image-arm64 ibverbs-providers libhwloc-dev libibverbs-dev librdmacm-dev
  )
  rm -rf "$root"
  # This namespace has only one user.
  TAR_OPTIONS=--no-same-owner mmdebstrap --quiet --mode=root --variant=extract --architectures=arm64 --skip=chroot/mount \
    --include="${packages[*]}" bookworm "$root"
}

environments() {
  python "$here/stage.py" environments "${options[@]}"
  bash "$here/../cross/toolkit.sh" "$work/cuda"
  # pip would choose PyTorch's dependencies for this machine's CPU.
  python -m pip install --quiet --no-deps --only-binary :all: --python-version 3.12 --upgrade \
    --platform manylinux_2_28_aarch64 --target "$PREFIX/lib/python3.12/site-packages" \
    torch==2.9.1 numpy typing-extensions scikit-build-core packaging pathspec
  # The emulated machine cannot write bytecode there, and would compile it in every process.
  python -m compileall -q -x '/(site-packages|test)/' "$PREFIX/lib/python3.12"
  # Debian's stand in for conda-forge's rdma-core and libhwloc.
  cp -r "$root"/usr/include/{infiniband,rdma,hwloc*,aarch64-linux-gnu/hwloc} "$PREFIX/include"
  cp -P "$root"/usr/lib/aarch64-linux-gnu/lib{{ibverbs,rdmacm,mlx5,hwloc}.so*,{nl-route-3,udev}.so.*} \
    "$root"/lib/aarch64-linux-gnu/libnl-3.so.* "$PREFIX/lib"
  # Scripts then see an Arm machine. The shell, make and Perl stay this machine's, since
  # emulating them would triple the time, and what they write does not depend on it.
  ln -sf "$root/bin/uname" "$work/compilers/bin"
}

# build PACKAGE: runs its recipe's script with the variables that rattler-build would set.
build() (
  python "$here/stage.py" source "--package=$1" "${options[@]}"
  export RECIPE_DIR=$recipes/$1 SRC_DIR=$work/sources/$1 BUILD_PREFIX=$work/compilers
  export CONDA_BUILD=1 CONDA_PREFIX=$BUILD_PREFIX PYTHON=$PREFIX/bin/python CCACHE_DIR=$work/ccache
  export PATH=$BUILD_PREFIX/bin:$PREFIX/bin:$PATH PKG_CONFIG_LIBDIR=$PREFIX/lib/pkgconfig
  export CUDA_TARGET=aarch64-linux SYSTEM_CUDA=$work/cuda CUDA_IPC=false RDMA=true BUNDLED_HWLOC=false
  CPU_COUNT=$(nproc) && export CPU_COUNT
  # These name this machine's compilers.
  unset CC CXX CFLAGS CXXFLAGS CPPFLAGS LDFLAGS CMAKE_ARGS CMAKE_PREFIX_PATH
  set +euo pipefail
  for script in "$BUILD_PREFIX"/etc/conda/activate.d/*.sh; do
    # shellcheck source=/dev/null
    source "$script" >/dev/null
  done
  set -euo pipefail
  [[ $BUILD == "$HOST" && $HOST == aarch64-* ]]
  cd "$SRC_DIR"
  bash "$RECIPE_DIR/build.sh"
)

# step NAME COMMAND...
step() {
  local name=$1 started=$SECONDS
  if [[ -e $work/$name.passed ]]; then
    printf '%-14s skipped, since it has passed before. To repeat it, delete %s\n' "$name" "$work/$name.passed"
    return
  fi
  # In the background, since `set -e` does not hold in a function on the left of `||`.
  "${@:2}" >"$work/$name.log" 2>&1 &
  wait $! || {
    tail -n 30 "$work/$name.log"
    echo "error: the step $name failed. Full log: $work/$name.log"
    exit 1
  }
  printf '%-14s %5d s  passed\n' "$name" $((SECONDS - started)) | tee "$work/$name.passed"
}

mkdir -p "$work"
step debian debian
step environments environments
for package in ucx openmpi pytorch-mpi; do
  step "$package" build "$package"
done
rm -f "$work/boot.passed"
step boot bash "$here/boot.sh" "$work"
