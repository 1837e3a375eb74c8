# shellcheck shell=bash
# Shared by the build scripts. A recipe links to this file, which puts it in its fingerprint.

use_ccache() {
  CCACHE_DIR=$(realpath -m "$CCACHE_DIR")
  # The compilers are unpacked anew for every build, so their times say nothing.
  export CCACHE_COMPILERCHECK=content
}

# Runs ./configure, and shows its log if it fails.
configure() {
  ./configure --prefix="$PREFIX" --build="$BUILD" --host="$HOST" "$@" || {
    tail -n 300 config.log
    exit 1
  }
}

# Sets $cuda to the target's part of conda's toolkit or of the system's.
find_cuda() {
  local home=$SYSTEM_CUDA
  [[ $home != none ]] || home=$PREFIX
  cuda=$home/targets/$CUDA_TARGET
  [[ -d $cuda ]] || cuda=$home
  cuda_stubs=$SRC_DIR/.cuda-stubs
  mkdir -p "$cuda_stubs"
}

# stub_for LIBRARY HEADER STEM: puts a library of the GPU driver in $cuda_stubs, to link against.
# Some toolkits come without stubs. Then one is made from the header. Neither kind is shipped.
stub_for() {
  local library=$1 header=$cuda/include/$2 stem=$3 folder
  if [[ ! -f $header ]]; then
    echo "error: the CUDA toolkit lacks $header. Install its development packages."
    exit 1
  fi
  for folder in lib/stubs lib64/stubs; do
    if [[ -f $cuda/$folder/$library ]]; then
      cp "$cuda/$folder/$library" "$cuda_stubs/"
      break
    fi
  done
  if [[ ! -f $cuda_stubs/$library ]]; then
    # Macros rename many functions, and both names are linked.
    "$CC" -E -P "$header" | cat - "$header" | grep -oE "\b${stem}[A-Z]\w*" | sort -u |
      sed 's/.*/void &(void) {}/' |
      "$CC" -x c - -shared -fPIC -Wl,-soname,"$library.1" -o "$cuda_stubs/$library"
  fi
}
