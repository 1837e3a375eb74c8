#!/usr/bin/env bash
# boot.sh WORK: starts Debian's Arm kernel on an emulated machine without a network, where init.sh
# tests what run.sh has built.
set -euo pipefail

work=$1 root=$1/root
here=$(realpath "$(dirname "$0")")
kernel=$(basename "$root"/lib/modules/*)

cp "$here/init.sh" "$root/init"
chmod +x "$root/init"
depmod --basedir "$root" "$kernel"
rm -rf "$root/recipes"
cp -rL "$here/../../recipes" "$root/recipes"
(
  cd "$root"
  # All modules would be three times as much as the rest.
  find . \( -path ./boot -o -name '*.ko' -o -path ./usr/share/doc \) -prune -o -print
  modprobe --dirname . --set-version "$kernel" --show-depends --all \
    9p 9pnet_virtio virtio_pci dummy crc32_generic rdma_rxe rdma_ucm | grep -o 'lib/modules/.*\.ko' | sort -u
) | cpio --quiet --create --format newc --directory "$root" >"$work/initrd"

timeout 3600 qemu-system-aarch64 -machine virt -cpu "$QEMU_CPU" -smp 2 -m 6G -nographic -nic none -no-reboot \
  -kernel "$root/boot/vmlinuz-$kernel" -initrd "$work/initrd" -append "quiet panic=-1 WORK=$work" \
  -virtfs "local,path=$work,mount_tag=work,security_model=none,readonly=on" </dev/null | tee "$work/console"
grep -q '^all tests have passed' "$work/console"
