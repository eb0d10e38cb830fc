#!/usr/bin/env bash
# Run a command as an MPI job of two network namespaces, joined by one cable, with no shared memory.
# Usage: [DELAY_MS=2 RATE=200mbit NETMOD=ofi] benchmarks/two_hosts.sh COMMAND...
# Needs Linux, root, iproute2, and MPICH's mpiexec on the path. A delay, which is for each direction,
# also needs vde-switch and vde-wirefilter.
set -euo pipefail
near=minirt-near-$$
far=minirt-far-$$
folder=$(mktemp -d)

clean_up() {
    jobs -p | xargs --no-run-if-empty kill
    ip netns delete "$near" || true
    ip netns delete "$far" || true
    rm -rf "$folder"
}
trap clean_up EXIT

ip netns add "$near"
ip netns add "$far"
if [ -z "${DELAY_MS:-}" ]; then
    ip link add cable netns "$near" type veth peer name cable netns "$far"
else
    ip -n "$near" tuntap add cable mode tap
    ip -n "$far" tuntap add cable mode tap
    # Both end when their input does, so they read a pipe that stays open. The job's processes spin,
    # so these need a higher priority to pass each packet on in time.
    mkfifo "$folder/open" && exec 3<>"$folder/open"
    ip netns exec "$near" chrt 1 vde_switch --hub --tap cable --sock "$folder/hub" <&3 >/dev/null &
    until [ -e "$folder/hub/ctl" ]; do kill -0 $! && sleep 0.1; done
    ip netns exec "$far" chrt 1 wirefilter -v "$folder/hub:tap://cable" -d "$DELAY_MS" <&3 &
fi
ip -n "$near" address add 10.77.0.1/24 dev cable
ip -n "$far" address add 10.77.0.2/24 dev cable
for namespace in "$near" "$far"; do
    ip -n "$namespace" link set lo up
    ip -n "$namespace" link set cable up
    if [ -n "${RATE:-}" ]; then
        tc -n "$namespace" qdisc add dev cable root tbf rate "$RATE" burst 4kb limit 16mb
    fi
done

# The kernel may take a second to report that a link is running, and until then UCX ignores it.
for namespace in "$near" "$far"; do
    while [[ $(ip -n "$namespace" link show cable) == *NO-CARRIER* ]]; do sleep 0.1; done
done

# mpiexec calls this as it would call ssh: the host, then the command.
cat >"$folder/enter" <<END
#!/bin/sh
[ "\$1" = 10.77.0.1 ] && namespace=$near || namespace=$far
shift
exec ip netns exec "\$namespace" sh -c "\$*"
END
chmod +x "$folder/enter"

ip netns exec "$near" env MPIEXEC_TIMEOUT=600 MPIR_CVAR_NOLOCAL=1 \
    MPIR_CVAR_CH4_NETMOD="${NETMOD:-ucx}" UCX_TLS=tcp UCX_NET_DEVICES=cable \
    FI_PROVIDER=tcp FI_TCP_IFACE=cable \
    mpiexec -launcher rsh -launcher-exec "$folder/enter" -iface cable \
    -hosts 10.77.0.1,10.77.0.2 -n 2 "$@" </dev/null
sent=$(ip netns exec "$near" cat /sys/class/net/cable/statistics/tx_bytes)
echo "The first host's interface sent $sent bytes." >&2
