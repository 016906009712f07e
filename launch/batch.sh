# shellcheck shell=bash disable=SC2154
# What our batch script adds to NeMo-Run's, which would requeue after every failure and never after a time-out.
# It runs outside any container, so it is plain bash. The launcher sets the other nvfp4_ variables.

nvfp4_log=$nvfp4_run_dir/logs/job-$SLURM_JOB_ID.log
nvfp4_final=${nvfp4_log%.log}.final    # a rank makes it after a mistake, and the launcher on Ctrl-C
nvfp4_stalls=${nvfp4_log%.log}.stalls  # a line for each of the last attempts that saved nothing

begin_attempt() {
    mkdir -p "$nvfp4_run_dir/logs" && exec >>"$nvfp4_log" 2>&1 || exit
    echo "Slurm job $SLURM_JOB_ID, attempt $((${SLURM_RESTART_COUNT:-0} + 1)), on $SLURM_JOB_NODELIST at $(date)"
    rm -f "$nvfp4_final"
    nvfp4_saved_before=$(saved)
    RENDEZVOUS_HOST=$(rendezvous_host "$head_node_ip")
    export RENDEZVOUS_HOST
    export SLURM_EXPORT_ENV=ALL  # srun would take over sbatch's --export=NONE, and drop what is set here
    export PET_RDZV_CONF=${PET_RDZV_CONF:-timeout=900}  # containers may start minutes apart
}

setup_failed() {
    echo "Not requeued: line $1 of launch.slurm.setup failed."  # its text may hold a secret
    exit 2
}

# `hostname --ip-address` may print several addresses, or only one that means the asking host.
rendezvous_host() {
    local address
    for address in $1; do
        if [[ $address =~ ^[0-9.]+$ && $address != 127.* ]]; then
            echo "$address"
            return
        fi
    done
    srun --nodes=1 --ntasks=1 -w "$head_node" hostname
}

saved() {
    ls -d "$nvfp4_run_dir"/{checkpoints,pretrain_checkpoints}/step_???????? "$nvfp4_run_dir/pretrained" 2>/dev/null
}

requeue_unless_futile() {
    trap - TERM  # a requeue ends this script with one
    if [[ $(saved) == "$nvfp4_saved_before" ]]; then echo >>"$nvfp4_stalls"; else : >"$nvfp4_stalls"; fi
    local stalled
    stalled=$(wc -l <"$nvfp4_stalls")
    if [[ -e $nvfp4_final ]]; then
        echo "Not requeued: $(head -n 1 "$nvfp4_final")"
    elif [[ -n $nvfp4_requeues ]] && ((${SLURM_RESTART_COUNT:-0} >= nvfp4_requeues)); then
        echo "Not requeued: launch.slurm.requeues is $nvfp4_requeues."
    elif ((stalled > nvfp4_retries)); then
        echo "Not requeued: $stalled attempts in a row ended without a new checkpoint."
    else
        echo "Requeuing: the run is not done."
        scontrol requeue "$SLURM_JOB_ID" || echo "Not requeued: Slurm refused."
    fi
}

# Slurm sends TERM at the time limit, and also to cancel or preempt a job.
on_term() {
    if [[ $(squeue --noheader --states=all --jobs="$SLURM_JOB_ID" --format=%r) == TimeLimit ]]; then
        echo "The time limit came before the job had ended."
        requeue_unless_futile
    fi
}

# NeMo-Run's script ends with an srun, and that one is this function.
take_over_srun() {
    # shellcheck disable=SC2317
    srun() {
        trap 'on_term; wait; exit 143' TERM  # if this script ended first, so would the ranks' time to save
        command srun "$@" &  # bash would put off the trap until a command in the foreground has ended
        wait $! && return
        local status=$?
        # A job that is being cancelled or preempted is no longer running, and is not ours to requeue.
        if [[ $(squeue --noheader --states=all --jobs="$SLURM_JOB_ID" --format=%T) == @(RUNNING|"") ]]; then
            requeue_unless_futile
            return "$status"
        fi
        on_term
        exit 143
    }
}
