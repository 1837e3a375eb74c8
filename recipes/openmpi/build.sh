#!/usr/bin/env bash
set -euo pipefail
# shellcheck source=recipes/common.sh
source "$RECIPE_DIR/common.sh"

find_cuda
stub_for libcuda.so cuda.h cu

hwloc=$PREFIX
[[ $BUNDLED_HWLOC == false ]] || hwloc=internal

# Without HOME, as in a service, Open MPI stops and PMIx crashes. They only seek settings there.
sed -i 's|= getenv("HOME");|= getenv("HOME") ? getenv("HOME") : "/";|' \
  opal/util/opal_environ.c 3rd-party/openpmix/src/util/pmix_environ.c

flags=(
  --disable-static --disable-dependency-tracking --disable-sphinx
  # Without the second flag configure can succeed and drop CUDA.
  --with-cuda="$cuda" --with-cuda-libdir="$cuda_stubs"
  --with-ucx="$PREFIX" --with-cma
  --with-hwloc="$hwloc" --with-libevent="$PREFIX" --with-zlib="$PREFIX"
  --with-pmix=internal --with-prrte=internal --with-slurm
  # Remote nodes find prted without any shell set-up.
  --enable-prte-prefix-by-default
  # Loadable, so that libmpi itself does not need the GPU driver.
  "--enable-mca-dso=accelerator-cuda,btl-smcuda,rcache-gpusm,rcache-rgpusm"
  # btl-uct uses UCX's unstable inner interface. PRRTE's netlink ignores --without-libnl.
  "--enable-mca-no-build=btl-uct,prtereachable-netlink"
  # OpenSHMEM fails with GCC 14, and OMPIO provides MPI-IO without ROMIO.
  --disable-oshmem --disable-io-romio --disable-mpi-fortran --disable-mpi-java --disable-ipv6
  --without-gpfs --without-hcoll --without-ime --without-knem --without-libnl --without-lsf
  --without-lustre --without-memkind --without-munge --without-ofi --without-portals4
  --without-psm2 --without-pvfs2 --without-rocm --without-sge --without-tm --without-ucc
  --without-ugni --without-usnic --without-xpmem
)

configure "${flags[@]}"
if ! grep -q 'define OPAL_CUDA_SUPPORT 1' opal/include/opal_config.h; then
  echo "error: configure dropped CUDA; it could not link the stub in $cuda_stubs"
  exit 1
fi

use_ccache
make -j"$CPU_COUNT" CC="ccache $CC"
make install

find "$PREFIX/lib" -name '*.la' -delete
# Release tarballs bring the whole manual as HTML.
rm -rf "$PREFIX"/share/doc/{openmpi,pmix,prrte}

# The wrappers would otherwise call this build's compilers, which users do not have.
sed -i --follow-symlinks 's/^compiler=.*/compiler=cc/' \
  "$PREFIX"/share/{openmpi/mpicc,pmix/pmixcc}-wrapper-data.txt
sed -i --follow-symlinks 's/^compiler=.*/compiler=c++/' \
  "$PREFIX/share/openmpi/mpic++-wrapper-data.txt"

for defaults in openmpi-mca-params.conf prte-mca-params.conf; do
  cat "$RECIPE_DIR/$defaults" >>"$PREFIX/etc/$defaults"
done

if [[ $CUDA_IPC == false ]]; then
  printf '\n# Jetson boards have no CUDA IPC.\nbtl_smcuda_use_cuda_ipc = 0\n' \
    >>"$PREFIX/etc/openmpi-mca-params.conf"
fi

mkdir bundled-licenses
for licence in 3rd-party/*/{LICENSE,COPYING}; do
  [[ ! -f $licence ]] || cp "$licence" "bundled-licenses/$(basename "${licence%/*}")"
done
