#!/bin/sh
# Usage: switch.sh FOLDER HOSTS COMMAND...
# Runs a command on the first of so many hosts, which are network namespaces of this machine, joined
# by a bridge. Host N is `hostN` at 10.77.0.N, and mpirun can reach them all.
# With $RATE, such as 400mbit, each link carries that much each way, and a port queues $QUEUE bytes.
# With $DELAY, a packet takes so many microseconds from host to host. That needs /dev/net/tun.
# $CABLES, such as "1-2 2-3", adds cables of $CABLE_RATE. The Cth is cableC, in 10.79.C.0/24.
# $CONGESTION, such as cubic, replaces the kernel's default for TCP's congestion control.
# Start it in namespaces of its own, as networks.py does: it mounts, and leaves processes behind.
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
[ "${DELAY:-0}" = 0 ] ||
  "${CXX:-c++}" -std=c++17 -O2 -o "$folder/delay_line" "$(dirname "$0")/delay_line.cpp"

# Usage: make_links MICROSECONDS END END [END END]...
make_links() {
  delay=$1
  shift
  if [ "$delay" != 0 ] && [ $# != 0 ]; then
    "$folder/delay_line" "$delay" "$@" &
    for end; do
      until ip link show "$end" >/dev/null 2>&1; do kill -0 $!; done
    done
    return
  fi
  while [ $# != 0 ]; do
    ip link add "$1" type veth peer name "$2"
    shift 2
  done
}

# Usage: bring_up HOST LINK SUBNET
# A namespace's own default may only be one of the few that the kernel allows to every user.
bring_up() {
  "$folder/remote-shell" "10.77.0.$1" "ip address add $3.$1/24 dev $2
    ip link set $2 up
    ${CONGESTION:+ip route change $3.0/24 dev $2 src $3.$1 congctl $CONGESTION}"
}

# shellcheck disable=SC2046
make_links $((${DELAY:-0} / 2)) $(seq "$hosts" | sed 's/.*/port& lan&/')
# shellcheck disable=SC2046
make_links "${DELAY:-0}" $(seq "$(echo "${CABLES:-}" | wc -w)" | sed 's/.*/end&a end&b/')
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
  ip link set "port$number" up master switch
  ip link set "lan$number" netns "$host" name lan
  bring_up "$number" lan 10.77.0
  if [ -n "${RATE:-}" ]; then
    # The burst holds one of the kernel's largest segments. A host holds back what it cannot send yet.
    shaper="root tbf rate $RATE burst 70kb limit"
    "$folder/remote-shell" "$address" "tc qdisc add dev lan $shaper 4mb"
    sh -ec "tc qdisc add dev port$number $shaper ${QUEUE:-128kb}"
  fi
done

count=0
for cable in ${CABLES:-}; do
  count=$((count + 1))
  name=cable$count
  ip link set "end${count}a" netns "$(cat "$folder/10.77.0.${cable%-*}.pid")" name "$name"
  ip link set "end${count}b" netns "$(cat "$folder/10.77.0.${cable#*-}.pid")" name "$name"
  for number in "${cable%-*}" "${cable#*-}"; do
    bring_up "$number" "$name" "10.79.$count"
    [ -z "${CABLE_RATE:-}" ] || "$folder/remote-shell" "10.77.0.$number" \
      "tc qdisc add dev $name root tbf rate $CABLE_RATE burst 70kb limit 4mb"
  done
done
# The kernel can take a second to notice a link's carrier.
for number in $(seq "$hosts"); do
  while "$folder/remote-shell" "10.77.0.$number" ip link | grep -Eq '(lan|cable).*NO-CARRIER'; do
    sleep 0.05
  done
done

export PRTE_MCA_plm_ssh_agent="$folder/remote-shell" OMPI_MCA_plm_rsh_agent="$folder/remote-shell"
export PRTE_MCA_prte_if_include=lan OMPI_MCA_oob_tcp_if_include=lan OMPI_MCA_btl_tcp_if_include=lan
export GLOO_SOCKET_IFNAME=lan HOSTS="$hosts"
nsenter --target "$(cat "$folder/10.77.0.1.pid")" --net --uts "$@"
