#!/usr/bin/env bash
# Installs what the test hosts run, on Debian or Ubuntu. Run it as root, on a machine for tests:
# outside a container, apt also starts these servers.
set -euo pipefail

apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
  fish gcc git libc6-dev iproute2 nftables openssh-client openssh-server procps rsync sshfs tcsh \
  munge slurm-client slurmctld slurmd
