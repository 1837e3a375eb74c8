#!/usr/bin/env bash
set -euo pipefail

cuda="$PREFIX/targets/$CUDA_TARGET"

if [[ ! -x configure ]]; then
  # Debian's tarball sets aside a folder that configure.ac refers to.
  [[ ! -d debian.upstream ]] || mv debian.upstream debian
  ./autogen.sh
fi

# Old releases use uint32_t here without its header, which GCC 13 refuses.
header=test/apps/sockaddr/sa_util.h
if [[ -f $header ]] && ! grep -q stdint "$header"; then
  sed -i '1i #include <cstdint>' "$header"
fi

# UCX compiles with -g -Werror, which each new compiler breaks.
export CFLAGS="$CFLAGS -g0 -Wno-error"
export CXXFLAGS="$CXXFLAGS -g0 -Wno-error"
export LDFLAGS="$LDFLAGS -L$cuda/lib/stubs"

flags=(
  --prefix="$PREFIX" --build="$BUILD" --host="$HOST"
  --disable-static --disable-dependency-tracking --disable-doxygen-doc
  --disable-assertions --disable-debug --disable-logging --disable-params-check
  # It would tune the code for the CPU that builds it.
  --disable-optimizations
  --enable-mt --enable-cma --disable-openmp
  --with-cuda="$cuda"
  --with-verbs="$PREFIX" --with-rdmacm="$PREFIX"
  --with-rc --with-ud --with-dc --with-dm --with-devx --with-ib-hw-tm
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
for flag in --with-mlx5 --with-mlx5-dv --disable-numa \
  --without-efa --without-gaudi --without-gda --without-mad --without-ze; do
  add_if_known "$flag"
done

./configure "${flags[@]}" || {
  tail -n 300 config.log
  exit 1
}

CCACHE_DIR=$(realpath -m "$CCACHE_DIR")
# The compilers are unpacked anew for every build, so their times say nothing.
export CCACHE_COMPILERCHECK=content
make -j"$CPU_COUNT" CC="ccache $CC" CXX="ccache $CXX"
make install
find "$PREFIX/lib" -name 'libuc*.la' -delete
