#!/usr/bin/env bash
# Runs a command beside a one-node Slurm cluster, which ends with it:
#   sudo scripts/with_slurm.sh .venv/bin/pytest -m slurm
# It needs Debian's slurmctld, slurmd, slurm-client, munge and iproute2. The cluster has a network
# of its own with nothing but loopback, and keeps its key, settings and state in a temporary folder.
set -euo pipefail
if [ -z "${IN_OWN_NETWORK:-}" ]; then
    IN_OWN_NETWORK=1 exec unshare --net "$0" "$@"
fi
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Slurm resolves no name on a host with 127.0.0.1 alone.

folder="$(mktemp -d)"
daemons=()
stop() {
    scancel --me --signal=KILL --full 2> /dev/null || true
    for _ in $(seq 20); do [ -n "$(squeue -h -t R,CG 2> /dev/null)" ] && sleep 1; done
    kill "${daemons[@]}" 2> /dev/null || true
    wait
    rm -rf "$folder"
}
trap stop EXIT
chmod 755 "$folder"
mkdir "$folder/state" "$folder/spool"
export SLURM_CONF="$folder/slurm.conf"
cat > "$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$folder/munge,cred_expire=10
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1000
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=10
NodeName=node NodeAddr=127.0.0.1 NodeHostname=$(hostname -s) CPUs=8 RealMemory=32000
PartitionName=test Nodes=node Default=YES
END

mungekey --create --keyfile="$folder/key"
munged --foreground --key-file="$folder/key" --socket="$folder/munge" \
    --pid-file="$folder/munged.pid" --seed-file="$folder/seed" > "$folder/munged.log" 2>&1 &
daemons+=($!)
sleep 1
slurmctld -D > "$folder/slurmctld.log" 2>&1 &
daemons+=($!)
slurmd -D -N node > "$folder/slurmd.log" 2>&1 &
daemons+=($!)
for _ in $(seq 30); do
    if [ "$(sinfo -h -o %T 2> /dev/null)" = idle ]; then
        sinfo --version
        "$@"
        exit
    fi
    sleep 1
done
tail "$folder"/*.log >&2
exit 1
