#!/bin/sh
# Usage: switch.sh FOLDER HOSTS COMMAND...
# Runs a command on the first of so many hosts, which are network namespaces of this machine, joined
# by a bridge. Host N is `hostN` at 10.77.0.N, and mpirun can reach them all.
# With $RATE, such as 400mbit, each link carries that much each way, and a port queues $QUEUE bytes.
# Start it in namespaces of its own, as test_network.py does: it mounts, and leaves processes behind.
set -eu
folder=$1 hosts=$2
shift 2

# MPI names its files by host name and process number, which another run of this script has too.
mount -t tmpfs tmpfs /dev/shm
export TMPDIR=/dev/shm

cat >"$folder/remote-shell" <<'END'
#!/bin/sh
host=$(cat "$(dirname "$0")/$1.pid")
shift
exec nsenter --target "$host" --net --uts sh -ec "$*"
END
chmod +x "$folder/remote-shell"

ip link add switch up type bridge
for number in $(seq "$hosts"); do
  unshare --net --uts sleep infinity &
  host=$! address=10.77.0.$number
  while [ "$(readlink "/proc/$host/ns/uts")" = "$(readlink /proc/self/ns/uts)" ]; do sleep 0.01; done
  echo "$host" >"$folder/$address.pid"

  # As on real nodes, all have a docker0 with the same address, and it is listed first.
  "$folder/remote-shell" "$address" "hostname host$number
    ip link set lo up
    ip link add docker0 up type veth peer name container
    ip address add 172.17.0.1/16 dev docker0"
  ip link add "port$number" up master switch type veth peer name lan netns "$host"
  "$folder/remote-shell" "$address" "ip address add $address/24 dev lan; ip link set lan up"
  if [ -n "${RATE:-}" ]; then
    # The burst holds one of the kernel's largest segments. A host holds back what it cannot send yet.
    shaper="root tbf rate $RATE burst 70kb limit"
    "$folder/remote-shell" "$address" "tc qdisc add dev lan $shaper 4mb"
    sh -ec "tc qdisc add dev port$number $shaper ${QUEUE:-128kb}"
  fi
done

export PRTE_MCA_plm_ssh_agent="$folder/remote-shell" OMPI_MCA_plm_rsh_agent="$folder/remote-shell"
export PRTE_MCA_prte_if_include=lan OMPI_MCA_oob_tcp_if_include=lan OMPI_MCA_btl_tcp_if_include=lan
export GLOO_SOCKET_IFNAME=lan
nsenter --target "$(cat "$folder/10.77.0.1.pid")" --net --uts "$@"
