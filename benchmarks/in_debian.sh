#!/usr/bin/env bash
# Runs a command in Debian 13, whose PyTorch has its own MPI backend, with ours built beside it.
# Usage, as root: in_debian.sh ROOT COMMAND... The first use installs Debian into the folder ROOT.
set -euo pipefail
root=$1
shift
checkout=$(realpath "$(dirname "$0")/..")

packages=(
  python3-torch libtorch-dev pybind11-dev libopenmpi-dev libzstd-dev python3-dev python3-pip
  python3-scikit-build-core g++ cmake ninja-build iproute2 hostname
)

# The mounts end with the command. pivot_root, because a chroot may not make user namespaces.
inside() {
  # shellcheck disable=SC2016
  unshare --mount sh -ec '
    mount --bind "$1" "$1"
    cd "$1"
    mkdir -p checkout
    mount --bind -o ro "$2" checkout
    for folder in dev proc sys; do mount --rbind "/$folder" "$folder"; done
    pivot_root . mnt
    cd /checkout
    shift 2
    exec env -i PATH=/usr/sbin:/usr/bin HOME=/root PYTHONPYCACHEPREFIX=/var/cache/python "$@"
  ' sh "$root" "$checkout" "$@"
}

if [[ $(cat "$root/.complete" 2>/dev/null) != "${packages[*]}" ]]; then
  echo "Installing Debian 13 and its PyTorch into $root; the log is $root.log" >&2
  mkdir -p "$root"
  {
    [[ -x $root/usr/bin/apt-get && ! -e $root/debootstrap ]] ||
      debootstrap --variant=minbase trixie "$root" ${MPIFORGE_DEBIAN_MIRROR:+"$MPIFORGE_DEBIAN_MIRROR"}
    cp /etc/hosts "$root/etc/hosts"
    # No service may start.
    printf '#!/bin/sh\nexit 101\n' >"$root/usr/sbin/policy-rc.d"
    chmod +x "$root/usr/sbin/policy-rc.d"
    inside DEBIAN_FRONTEND=noninteractive \
      apt-get install --yes --no-install-recommends "${packages[@]}"
    inside apt-get clean
  } >"$root.log" 2>&1
  echo "${packages[*]}" >"$root/.complete"
fi

inside pip install --quiet --no-build-isolation --no-deps --break-system-packages \
  --root-user-action=ignore --no-warn-script-location \
  --config-settings=build-dir=/var/cache/backend ./backend >&2
inside "$@"
