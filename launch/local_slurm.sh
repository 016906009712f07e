#!/usr/bin/env bash
# Run a command beside a throwaway one-node Slurm, to try `launch.executor: slurm` without a cluster.
# Needs root on Debian 12. Everything lives in private namespaces with only a loopback interface, and ends with
# the command:
#
#   launch/local_slurm.sh .venv/bin/nemo-run launch recipes/quickstart.yaml \
#       launch.executor=slurm launch.slurm.account=test launch.device=cpu
set -euo pipefail

if [ $$ -ne 1 ]; then
    if ! command -v slurmdbd >/dev/null; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
            iproute2 mariadb-server munge slurm-client slurmctld slurmd slurmdbd >/dev/null
    fi
    exec unshare --net --uts --pid --fork --mount-proc --kill-child bash "$0" "$@"
fi

hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # Slurm's name look-ups want an address beside 127.0.0.1

state=$(mktemp -d)
chmod 755 "$state"
trap 'kill -KILL -1; rm -rf "$state"' EXIT  # -1 reaches this PID namespace only
export SLURM_CONF=$state/slurm.conf

wait_for() {
    for _ in $(seq 120); do
        "$@" >/dev/null 2>&1 && return
        sleep 0.5
    done
    tail "$state"/*.log >&2
    echo "Slurm did not come up: $* keeps failing" >&2
    exit 1
}

cat >"$state/slurm.conf" <<END
ClusterName=local
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$state/munge.socket,cred_expire=10
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
AccountingStorageType=accounting_storage/slurmdbd
AccountingStoragePass=$state/munge.socket
NodeName=localhost CPUs=$(nproc) RealMemory=$(awk '/MemTotal/ {print int($2 / 1024)}' /proc/meminfo)
PartitionName=all Nodes=localhost Default=YES
END
# NeMo-Run follows a job through sacct, which needs the accounting database.
install -m 600 /dev/stdin "$state/slurmdbd.conf" <<END
DbdHost=localhost
SlurmUser=root
AuthInfo=socket=$state/munge.socket
PidFile=$state/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
END

mungekey --keyfile "$state/munge.key"
munged --foreground --force --key-file "$state/munge.key" --socket "$state/munge.socket" \
    --pid-file "$state/munge.pid" --seed-file "$state/munge.seed" >"$state/munge.log" 2>&1 &
mariadb-install-db --no-defaults --user=root --datadir="$state/db" >"$state/db.log" 2>&1
mariadbd --no-defaults --user=root --datadir="$state/db" --socket="$state/db.socket" --skip-grant-tables \
    >"$state/db.log" 2>&1 &
wait_for mariadb-admin --socket="$state/db.socket" ping
slurmdbd -D >"$state/slurmdbd.log" 2>&1 &
wait_for sacctmgr list cluster
slurmctld -D >"$state/slurmctld.log" 2>&1 &
slurmd -D >"$state/slurmd.log" 2>&1 &
wait_for srun --immediate true
disown -a

"$@"
