#!/usr/bin/env bash
# Installs what tests/arm/run.sh needs, on Debian or Ubuntu. Run it as root.
set -euo pipefail

apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
  autoconf automake ccache cpio debian-archive-keyring kmod libtool mmdebstrap ninja-build patch \
  pkg-config qemu-system-arm qemu-user-static
