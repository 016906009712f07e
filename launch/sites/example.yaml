# A site profile. Copy it, fill it in, and extend it after the recipe:
#
#   extends: [recipes/qwen3_moe_nvfp4_rl.yaml, my_site.yaml]
launch:
  executor: slurm
  slurm:
    account: my-account
    partition: batch
    time: 4:00:00
    requeues: 20
    container: /shared/images/nvfp4-rl.sqsh   # from launch/Dockerfile; without it, this Python environment
    mounts: [/shared:/shared]
    # To submit from another machine:
    # ssh: {host: login.example.org, user: me, job_dir: /shared/nemo-run}
