# shellcheck shell=bash
# For recipes whose source is on PyPI. Link it into the recipe's folder.

# download PROJECT SHA256 OPTION...: puts its release $PKG_VERSION in .download, if it has that hash.
# pip finds it by name, so that a mirror in PIP_INDEX_URL or /etc/pip.conf serves too.
download() {
  echo "$1==$PKG_VERSION --hash=sha256:$2" >download.txt
  # The builder keeps pip off the network, so that nothing unpinned slips in.
  env -u PIP_NO_INDEX "$PYTHON" -m pip download --requirement download.txt --dest .download \
    --no-deps "${@:3}"
}

# unpack_sdist PROJECT SHA256: unpacks it here.
unpack_sdist() {
  download "$1" "$2" --no-binary :all: --no-build-isolation
  tar --strip-components 1 -xf .download/*.tar.gz
}
