#!/usr/bin/env bash
# Usage: two_hosts.sh FOLDER COMMAND...
# Runs a command on the head of a Ray cluster of two hosts, each with one CPU. Their name resolves
# to 127.0.1.1, as on Ubuntu. Start it in new user, network, UTS, mount and PID namespaces.
set -euo pipefail
folder=$1
shift

hostname ubuntu
printf '127.0.0.1 localhost\n127.0.1.1 ubuntu\n' >"$folder/hosts"
mount --bind "$folder/hosts" /etc/hosts
mount -t tmpfs none /run

ip netns add worker
ip link add head0 type veth peer name worker0 netns worker
ip address add 192.0.2.1/24 dev head0
ip -n worker address add 192.0.2.2/24 dev worker0
for link in lo head0; do ip link set $link up; done
for link in lo worker0; do ip -n worker link set $link up; done

# The tests' fork server is outside these namespaces. The head gets its own, and the worker none.
if [ -n "${COHORT_FORK_SERVERS:-}" ]; then
  COHORT_FORK_SERVERS=/run/forks
  mkdir $COHORT_FORK_SERVERS
  echo $$ >$COHORT_FORK_SERVERS/pid
fi
unset GLOO_SOCKET_IFNAME
export RAY_ADDRESS=192.0.2.1:6379 RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$SRANDOM$SRANDOM$SRANDOM
ray start --head --node-ip-address 192.0.2.1 --temp-dir /run/ray --include-dashboard false \
  --disable-usage-stats --num-cpus 1 --num-gpus 0 --object-store-memory 100000000
# `ray start` refuses to add a node where Ray has been told not to look for its own address.
COHORT_FORK_SERVERS= ip netns exec worker python - <<'PYTHON'
from ray._private.node import Node
from ray._private.parameter import RayParams

addresses = {"gcs_address": "192.0.2.1:6379", "node_ip_address": "192.0.2.2"}
resources = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100_000_000}
Node(RayParams(**addresses, **resources), shutdown_at_exit=False, spawn_reaper=False)
PYTHON
"$@"
