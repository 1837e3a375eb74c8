#!/usr/bin/env bash
set -euo pipefail

cuda="$PREFIX/targets/$CUDA_TARGET"

flags=(
  --prefix="$PREFIX" --build="$BUILD" --host="$HOST"
  --disable-static --disable-dependency-tracking --disable-sphinx
  # Without the second flag configure can succeed and drop CUDA.
  --with-cuda="$cuda" --with-cuda-libdir="$cuda/lib/stubs"
  --with-ucx="$PREFIX" --with-cma
  --with-hwloc="$PREFIX" --with-libevent="$PREFIX" --with-zlib="$PREFIX"
  --with-pmix=internal --with-prrte=internal --with-slurm
  # Remote nodes find prted without any shell set-up.
  --enable-mpirun-prefix-by-default
  # Loadable, so that libmpi itself does not need the GPU driver.
  "--enable-mca-dso=accelerator-cuda,btl-smcuda,rcache-gpusm,rcache-rgpusm"
  # This transport uses UCX's unstable inner interface; the UCX PML does its job.
  --enable-mca-no-build=btl-uct
  # OpenSHMEM fails with GCC 14, and OMPIO provides MPI-IO without ROMIO.
  --disable-oshmem --disable-io-romio --disable-mpi-fortran --disable-mpi-java --disable-ipv6
  --without-gpfs --without-hcoll --without-ime --without-knem --without-libnl --without-lsf
  --without-lustre --without-memkind --without-munge --without-ofi --without-portals4
  --without-psm2 --without-pvfs2 --without-rocm --without-sge --without-tm --without-ucc
  --without-ugni --without-usnic --without-xpmem
)

./configure "${flags[@]}" || {
  tail -n 300 config.log
  exit 1
}
if ! grep -q 'define OPAL_CUDA_SUPPORT 1' opal/include/opal_config.h; then
  echo "error: configure found no CUDA driver stub under $cuda/lib/stubs"
  exit 1
fi

CCACHE_DIR=$(realpath -m "$CCACHE_DIR")
# The compilers are unpacked anew for every build, so their times say nothing.
export CCACHE_COMPILERCHECK=content
make -j"$CPU_COUNT" CC="ccache $CC"
make install

find "$PREFIX/lib" -name '*.la' -delete
# The manuals are most of the package's size, and are online.
rm -rf "$PREFIX"/share/doc/{openmpi,pmix,prrte}

# The wrappers would otherwise call this build's compilers, which users do not have.
sed -i --follow-symlinks 's/^compiler=.*/compiler=cc/' \
  "$PREFIX"/share/{openmpi/mpicc,pmix/pmixcc}-wrapper-data.txt
sed -i --follow-symlinks 's/^compiler=.*/compiler=c++/' \
  "$PREFIX/share/openmpi/mpic++-wrapper-data.txt"

for defaults in openmpi-mca-params.conf prte-mca-params.conf; do
  cat "$RECIPE_DIR/$defaults" >>"$PREFIX/etc/$defaults"
done

mkdir bundled-licenses
for project in openpmix prrte treematch; do
  cp "3rd-party/$project/LICENSE" "bundled-licenses/$project"
done
