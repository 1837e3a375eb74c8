#!/usr/bin/env bash
# The first process of a test host. testbed.py starts it in namespaces of its own.
set -euo pipefail
name=$1 scratch=$2

hostname "$name"
# Hosts share nothing but the environment and the scratch folder.
for folder in /home /tmp /dev/shm /run; do
  mount -t tmpfs -o size=2g tmpfs "$folder"
done
mount -t sysfs sysfs /sys
mount -t overlay -o "lowerdir=$scratch/etc:/etc" overlay /etc
mkdir -m 755 /run/sshd
chmod 755 /home /run
# As udev makes it on a board. This machine's may be root's alone.
mknod -m 666 /run/fuse c 10 229
mount --bind /run/fuse /dev/fuse
cp -a "$scratch/home" /home/trainer

# As on real boards, every host has these with the same address, and they are listed first.
ip link set lo up
for decoy in docker0:172.17.0.1/16 l4tbr0:192.168.55.1/24; do
  ip link add "${decoy%:*}" type veth peer name "${decoy%:*}-end"
  ip address add "${decoy#*:}" dev "${decoy%:*}"
  ip link set "${decoy%:*}" up
  ip link set "${decoy%:*}-end" up
done

/usr/sbin/sshd -f "$scratch/sshd_config"
echo ready
# The host ends when the tests do, however they end. Meanwhile bash collects orphans.
read -r _
