#!/bin/sh
# Runs a command on the first of two hosts, 10.77.0.1 and .2, that are network namespaces of this
# machine. mpirun can reach the second. $QDISC, if set, shapes the link in each direction.
# Start it in namespaces of its own, as test_two_hosts.py does: it renames the host and mounts.
set -eu
folder=$1
shift

# MPI names its files by host name and process number, which another run of this script has too.
mount -t tmpfs tmpfs /dev/shm
export TMPDIR=/dev/shm

unshare --net --uts sleep infinity &
second=$!
while [ "$(readlink "/proc/$second/ns/uts")" = "$(readlink /proc/self/ns/uts)" ]; do sleep 0.1; done

# As on real nodes, both have a docker0 with the same address, and it is listed first.
prepare='ip link set lo up
  ip link add docker0 type veth peer name container
  ip address add 172.17.0.1/16 dev docker0
  ip link set docker0 up'
sh -ec "hostname first; $prepare"
nsenter --target "$second" --net --uts sh -ec "hostname second; $prepare"

ip link add lan type veth peer name lan netns "$second"
ip address add 10.77.0.1/24 dev lan
ip link set lan up
nsenter --target "$second" --net sh -ec 'ip address add 10.77.0.2/24 dev lan; ip link set lan up'
if [ -n "${QDISC:-}" ]; then
  shape="tc qdisc add dev lan root $QDISC"
  sh -ec "$shape"
  nsenter --target "$second" --net sh -ec "$shape"
fi

cat >"$folder/remote-shell" <<END
#!/bin/sh
shift
exec nsenter --target $second --net --uts sh -c "\$*"
END
chmod +x "$folder/remote-shell"

export PRTE_MCA_plm_ssh_agent="$folder/remote-shell" OMPI_MCA_plm_rsh_agent="$folder/remote-shell"
export PRTE_MCA_prte_if_include=lan OMPI_MCA_oob_tcp_if_include=lan OMPI_MCA_btl_tcp_if_include=lan
export GLOO_SOCKET_IFNAME=lan
"$@"
