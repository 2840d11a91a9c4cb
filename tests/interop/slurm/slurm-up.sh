#!/usr/bin/env bash
# Run a command against a throw-away Slurm cluster, then stop it. Needs root; no systemd, no cgroups.
#   [NODES=2] [CPUS=4] [KEEP=1] slurm-up.sh srun -n 4 hostname
# Nodes are node01..nodeNN, each with its own network namespace and host name; the command runs on "ctl".
# Everything lives in private net/uts/mount/pid namespaces, so nothing outside is bound or contacted,
# and whatever the daemons leave behind ends with the pid namespace.
set -euo pipefail
if [ "${1:-}" != --inside ]; then
  exec unshare --net --uts --mount --pid --fork --kill-child --mount-proc "$BASH" "$0" --inside "$@"
fi
shift
NODES=${NODES:-1} CPUS=${CPUS:-4} PATH=$PATH:/usr/sbin
D=$(mktemp -d "${STATE_DIR:-${TMPDIR:-/tmp}}/slurm.XXXXXX"); chmod 755 "$D"  # short: it holds unix sockets
pids=()
stop() {
  kill "${pids[@]}" 2>/dev/null || true
  for p in "${pids[@]}"; do timeout 3 tail -s 0.05 --pid="$p" -f /dev/null || kill -9 "$p" || true; done
  if [ -n "${KEEP:-}" ]; then echo "logs in $D" >&2; else rm -rf "$D"; fi
}
trap stop EXIT

hostname ctl
ip link set lo up
ip link add name br0 type bridge; ip addr add 10.77.0.254/24 dev br0; ip link set br0 up
{ echo "127.0.0.1 localhost"; echo "10.77.0.254 ctl"
  for i in $(seq "$NODES"); do printf '10.77.0.%d node%02d\n' "$i" "$i"; done; } >"$D/hosts"
mount --bind "$D/hosts" /etc/hosts   # seen in this mount namespace only
mount -t tmpfs tmpfs /run            # private home for `ip netns` and munge's socket
mount -t tmpfs tmpfs /dev/shm        # files there are named by pid, and every run has the same pids
mkdir /run/munge "$D/state"

export SLURM_CONF=$D/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=ctl
SlurmUser=root
StateSaveLocation=$D/state
SlurmdSpoolDir=$D/spool-%n
TmpFS=$D/spool-%n
SlurmctldPidFile=$D/slurmctld.pid
SlurmdPidFile=$D/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
# Only the backfill scheduler starts heterogeneous jobs.
SchedulerParameters=batch_sched_delay=0,bf_interval=1
MessageTimeout=60
# Believe CPUs= below even when the machine has fewer.
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node[01-$(printf %02d "$NODES")] CPUs=$CPUS Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
CONF
echo CgroupPlugin=cgroup/v1 >"$D/cgroup.conf"  # slurmd always loads one; v2 needs systemd, v1 stays idle
# Any device files will do as GPUs, since Slurm only hands them out.
printf 'Name=gpu File=/dev/%s\n' zero full >"$D/gres.conf"

mungekey --create --keyfile "$D/munge.key"
munged --foreground --key-file "$D/munge.key" --pid-file "$D/munged.pid" --seed-file "$D/munged.seed" \
  >"$D/munged.log" 2>&1 & pids+=($!)
for _ in $(seq 1000); do [ -S /run/munge/munge.socket.2 ] && break; sleep 0.05; done
slurmctld -D -c >"$D/slurmctld.log" 2>&1 & pids+=($!)
for _ in $(seq 1000); do [ -n "$(ss -Hltn 'sport = 6817')" ] && break; sleep 0.05; done
for i in $(seq "$NODES"); do
  n=$(printf node%02d "$i"); mkdir "$D/spool-$n"
  ip netns add "$n"
  ip link add name "v$i" type veth peer name eth0 netns "$n"; ip link set "v$i" master br0 up
  ip -n "$n" addr add "10.77.0.$i/24" dev eth0; ip -n "$n" link set eth0 up; ip -n "$n" link set lo up
  nsenter --net="/run/netns/$n" unshare --uts sh -c "hostname $n; exec slurmd -D -N $n" \
    >"$D/slurmd-$n.log" 2>&1 & pids+=($!)
done
ready() { [ "$(sinfo -h -N -t idle -o %t | grep -cx idle)" = "$NODES" ]; }
for _ in $(seq 1000); do ready && break; sleep 0.1; done
ready || { echo "slurm-up: nodes did not come up" >&2; tail -n 15 "$D"/*.log >&2; exit 125; }
"$@"
