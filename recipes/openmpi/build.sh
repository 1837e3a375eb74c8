#!/usr/bin/env bash
set -euo pipefail
# shellcheck source=recipes/common.sh
source "$RECIPE_DIR/common.sh"
# shellcheck source=recipes/autotools/autotools.sh
source "$RECIPE_DIR/autotools/autotools.sh"

find_cuda
stub_for libcuda.so cuda.h cu

hwloc=$PREFIX
[[ $BUNDLED_HWLOC == false ]] || hwloc=internal

# Without HOME, as in a service, Open MPI stops and PMIx crashes. They only seek settings there.
# https://github.com/open-mpi/ompi/blob/v5.0.10/opal/util/opal_environ.c#L267
# https://github.com/openpmix/openpmix/blob/v5.0.11/src/util/pmix_environ.c#L241
sed -i 's|= getenv("HOME");|= getenv("HOME") ? getenv("HOME") : "/";|' \
  opal/util/opal_environ.c 3rd-party/openpmix/src/util/pmix_environ.c

# PMIx 5.0.11 does not pass on the end of standard input, so a rank that reads it hangs. Not a patch
# file, since other releases lack these five lines.
# https://github.com/openpmix/openpmix/commit/e6fb272094f0ad8efef11ceb703fc5c5f976cf80
sed -i '/if (0 == bo.size) {/{N;/stdin fd has closed - nothing to do/{N;N;N;d}}' \
  3rd-party/openpmix/src/common/pmix_iof.c

# Up to 3.0.11, PRRTE serves its own host's ranks on the first interface that is not loopback, which
# may be Wi-Fi, so that tools on other hosts can attach. Later releases do that only on request.
sed -i 's/\(PMIX_SERVER_REMOTE_CONNECTIONS,\) &flag/\1 \&(bool){false}/' \
  3rd-party/prrte/src/prted/pmix/pmix_server.c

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

# configure uses one core for minutes. It finishes PMIx and PRRTE halfway, so they compile meanwhile.
# dash would run it a little faster, but skips its lines with += and still succeeds.
use_ccache
configure "${flags[@]}" &
configuring=$!
once_configured() {
  until grep -qs '^configure: exit 0' "$1/config.log"; do
    kill -0 "$configuring" 2>/dev/null || return
    sleep 0.5
  done
}
if once_configured 3rd-party/openpmix; then
  [[ $hwloc != internal ]] || quick_make -C 3rd-party/hwloc-*/
  make_ahead 3rd-party/openpmix/src src/include/pmix_{config,globals}.h
  quick_make -C 3rd-party/openpmix
fi
if once_configured 3rd-party/prrte; then
  beside when_idle make_ahead 3rd-party/prrte/src prte_config.h src/runtime/prte_globals.h
fi
wait "$configuring"
if ! grep -q 'define OPAL_CUDA_SUPPORT 1' opal/include/opal_config.h; then
  echo "error: configure dropped CUDA; it could not link the stub in $cuda_stubs"
  exit 1
fi

# Each of MPI's 440 functions has a file of its own, and reading the headers is nine tenths of the
# work. So they are compiled 110 to a file. A release in which that fails keeps its own way.
join_bindings() (
  cd ompi/mpi/c
  local index=0 file
  for file in $(make -s -f Makefile -f <(echo "list: ; @echo \$(libmpi_c_profile_la_SOURCES)") list); do
    printf '#define FUNC_NAME %s_name\n#include "%s"\n#undef FUNC_NAME\n' "${file%.c}" "$file" \
      >>"joined$((index / 110)).c"
    index=$((index + 1))
  done
  local joined=(joined*.c)
  local objects=("${joined[@]/%.c/.lo}")
  quick_make AM_CPPFLAGS=-DOMPI_BUILD_MPI_PROFILING=1 "${objects[@]}" 2>/dev/null || exit 0
  sed -i "s/^\(libmpi_c_profile_la_OBJECTS =\) .*[^\\]$/\1 ${objects[*]}/" Makefile
)

# Nothing links PRRTE, so it is made beside the rest. The test programs are not shipped.
sed -i '/^OPAL_3RDPARTY_SUBDIRS =/s/ prrte\b//' 3rd-party/Makefile
sed -i -E '/^SUBDIRS =/s/ (3rd-party|test)\b//g' Makefile
join_bindings
quick_make -C 3rd-party install
make_ahead opal opal_config.h opal/{class/opal_free_list,datatype/opal_convertor,util/proc}.h
quick_make -C opal
wait
beside when_idle quick_make -C 3rd-party/prrte install
installing_prrte=$!
make_ahead ompi ompi_config.h ompi/{communicator/communicator,datatype/ompi_datatype,op/op}.h
quick_make all
# Release tarballs bring the whole manual as HTML, which would be installed one file at a time.
rm -rf docs/html/*
quick_make install
wait "$installing_prrte"

# shellcheck disable=SC2086 # They are several words.
"$CC" $CFLAGS $LDFLAGS -shared -Wl,-soname,libmpi_cxx.so.40 "$RECIPE_DIR/mpi_cxx.c" \
  -o "$PREFIX/lib/libmpi_cxx.so.40"

find "$PREFIX/lib" -name '*.la' -delete
rm -rf "$PREFIX"/share/doc/{openmpi,pmix,prrte}

# The wrappers would otherwise call this build's compilers, which users do not have.
sed -i --follow-symlinks 's/^compiler=.*/compiler=cc/' \
  "$PREFIX"/share/{openmpi/mpicc,pmix/pmixcc}-wrapper-data.txt
sed -i --follow-symlinks 's/^compiler=.*/compiler=c++/' \
  "$PREFIX/share/openmpi/mpic++-wrapper-data.txt"

for defaults in openmpi-mca-params.conf prte-mca-params.conf; do
  cat "$RECIPE_DIR/$defaults" >>"$PREFIX/etc/$defaults"
done

# PRRTE 3.0.13 renamed both settings, and reads the old names after a user's variables.
if grep -q '"mapby"' 3rd-party/prrte/src/mca/rmaps/base/rmaps_base_frame.c; then
  sed -i 's/^rmaps_default_mapping_policy/mapby/; s/^hwloc_default_binding_policy/bindto/' \
    "$PREFIX/etc/prte-mca-params.conf"
fi

if [[ $CUDA_IPC == false ]]; then
  printf '\n# Jetson boards have no CUDA IPC.\nbtl_smcuda_use_cuda_ipc = 0\n' \
    >>"$PREFIX/etc/openmpi-mca-params.conf"
fi

mkdir bundled-licenses
for licence in 3rd-party/*/{LICENSE,COPYING}; do
  [[ ! -f $licence ]] || cp "$licence" "bundled-licenses/$(basename "${licence%/*}")"
done
