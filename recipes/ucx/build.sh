#!/usr/bin/env bash
set -euo pipefail
# shellcheck source=recipes/common.sh
source "$RECIPE_DIR/common.sh"
# shellcheck source=recipes/autotools/autotools.sh
source "$RECIPE_DIR/autotools/autotools.sh"

find_cuda
stub_for libcuda.so cuda.h cu
stub_for libnvidia-ml.so nvml.h nvml

if [[ ! -x configure ]]; then
  # Debian's tarball sets aside a folder that configure.ac refers to.
  [[ ! -d debian.upstream ]] || mv debian.upstream debian
  ./autogen.sh
fi

# UCX compiles with -g -Werror, which each new compiler breaks.
export CFLAGS="$CFLAGS -g0 -Wno-error"
export CXXFLAGS="$CXXFLAGS -g0 -Wno-error"
export LDFLAGS="$LDFLAGS -L$cuda_stubs"

flags=(
  --disable-static --disable-dependency-tracking --disable-doxygen-doc
  --disable-assertions --disable-debug --disable-logging --disable-params-check
  # It would tune the code for the CPU that builds it.
  --disable-optimizations
  --enable-mt --enable-cma --disable-openmp
  --with-cuda="$cuda"
  --without-bfd --without-fuse3 --without-gdrcopy --without-go --without-java
  --without-knem --without-rocm --without-ugni --without-xpmem
  # Only benchmark kernels need nvcc; do not pick up the system's.
  ac_cv_path_NVCC=
)

# These options come and go between releases, so ask this one which it has.
help=$(./configure --help)
add_if_known() {
  local feature=${1#--*-}
  if grep -Eq -- "--(with|without|enable|disable)-$feature([^-[:alnum:]]|$)" <<<"$help"; then
    flags+=("$1")
  fi
}
for flag in --disable-numa --without-{efa,gaudi,gda,mad,ze}; do
  add_if_known "$flag"
done

if [[ $RDMA == true ]]; then
  flags+=(--with-verbs="$PREFIX" --with-rdmacm="$PREFIX" --with-{rc,ud,dc,dm,devx,ib-hw-tm})
  add_if_known --with-mlx5
  add_if_known --with-mlx5-dv
else
  flags+=(--without-verbs --without-rdmacm)
fi

configure "${flags[@]}"
# No flag skips UCX's own test programs, which newer compilers and toolkits break.
echo 'all install:' >test/apps/Makefile

use_ccache
# One file of ucx_perftest takes so long that it would end the build alone, on one core.
beside make_ahead src/tools/perf/lib
for library in ucm ucs uct ucp; do
  quick_make -C "src/$library"
done
wait $!
quick_make all
make install
find "$PREFIX/lib" -name 'libuc*.la' -delete

if [[ $CUDA_IPC == false ]]; then
  # First in the file, since later sections apply to certain CPUs only.
  settings=$PREFIX/etc/ucx/ucx.conf
  mkdir -p "${settings%/*}"
  shipped=$(cat "$settings" 2>/dev/null || true)
  cat >"$settings" <<EOF
# Jetson boards have no CUDA IPC.
UCX_TLS=^cuda_ipc
# Without a GPU, UCX would warn that the line above names a transport which it lacks.
UCX_WARN_INVALID_CONFIG=n

$shipped
EOF
fi
