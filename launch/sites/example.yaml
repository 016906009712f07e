# A site profile. Copy it, fill it in, and extend it after the recipe:
#
#   extends: [recipes/qwen3_moe_nvfp4_rl.yaml, my_site.yaml]
launch:
  executor: slurm
  env:
    HF_HOME: /shared/huggingface              # the launcher downloads here, and the job reads it
  slurm:
    account: my-account
    partition: batch
    time: 4:00:00
    container: /shared/images/nvfp4-rl.sqsh   # from launch/Dockerfile; without it, this Python environment
    mounts: [/shared:/shared]
    # What some sites need:
    # qos: normal
    # constraint: h100
    # memory: null                            # where --mem is refused
    # sbatch: {gres: "gpu:8", gpus-per-node: null}
    # srun: {cpu-bind: none}
    # setup: [module load gcc, export MELLANOX_VISIBLE_DEVICES=all]
    # To submit from another machine:
    # ssh: {host: login.example.org, user: me, job_dir: /shared/nemo-run}
