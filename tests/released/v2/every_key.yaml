# Every key of the release, each with a value that is not its default wherever another one is allowed.
output_dir: /runs/every-key
seed: 7
steps: 5
self_check: true
model:
  path: some/model
  revision: v1
  config: {rope_theta: 500.0}
  tokenizer: bytes
  tokenizer_revision: v2
  freeze: [{match: lm_head, layers: null}]
lora: {rank: 8, alpha: 16.0, share_factors: false}
pretrain:
  steps: 3
  data: generated:nim
  sequence_length: 32
  checkpoint_every: 2
  batch_size: 4
  balance_loss: 0.5
  optimizer: &optimizer
    lr: 0.25
    schedule: cosine
    warmup_steps: 2
    betas: [0.5, 0.75]
    eps: 0.001
    weight_decay: 0.5
    clip_grad: 2.0
    spike_factor: 3.0
    skip_spikes: true
    offload: true
  precision: &precision
    experts: fp8
    activations: bf16
    scale_search: weights
    activation_scale: tensor
    four_over_six: mae
    bound: {weights: 448, activations: 448}
    weight_block: 16x16
    backward: quantized
    hadamard: true
    stochastic_rounding: true
    weight_decay: true
    overrides: [{match: "*.down_proj", layers: last 15%, format: bf16}]
data:
  path: some/problems
  revision: v3
  split: first
  eval_path:
    quiz:
      path: other/problems
      revision: v4
      subset: hard
      split: last
      prompt_column: p
      prompt_template: "{{ p }}?"
      answer_column: r
      system_prompt: Be right.
      instruction: Be quick.
      reward: [exact, math]
      reward_weights: [0.5, 2.0]
      environment: calculator
      environment_kwargs: {rounds: 2}
      weight: 2.0
      samples: 3
  eval_revision: v5
  eval_split: second
  holdout: 0.5
  subset: main
  prompt_column: q
  prompt_template: "{{ q }}!"
  answer_column: a
  raw_answers: true
  system_prompt: Be kind.
  instruction: Be brief.
  chat_template: false
  chat_template_kwargs: {enable_thinking: true}
  max_prompt_tokens: 64
  date: "2026-12-31"
  reward: exact
  reward_weights: [0.5]
  environment: nim
  environment_kwargs: {opponent: random}
  concurrency: 3
  timeout: 5.0
  on_error: skip
  max_failed_share: 0.25
precision: *precision
algorithm:
  name: ppo
  baseline: leave_one_out
  normalize: false
  ratio: sequence
  clip_low: 0.5
  clip_high: 0.75
  dual_clip: 3.0
  average: prompt
  mini_batches: 2
  epochs: 2
  kl: 0.5
  entropy: 0.25
  drop_uniform_groups: true
  max_refills: 2
  overlong_tokens: 4
  overlong_penalty: 0.5
  importance: {mode: mask, level: sequence, bounds: [0.25, 4.0]}
  value: {lr: 0.5, weight: 0.25, clip: 0.25, gamma: 0.5, gae_lambda: 0.5}
optimizer: *optimizer
rollout:
  prompts: 4
  samples: 2
  max_tokens: 16
  max_episode_tokens: 128
  temperature: 0.5
  stop_tokens: [3]
  stop_strings: [END]
  exact: false
  precision: *precision
  replay_routing: true
  audit: true
  max_staleness: 2
  sampler_ranks: 1
  max_in_flight: 12
  expert_parallel: 2
  max_batch: 8
  cache_tokens: 1024
  release_memory: true
trainer: {spec: transformer_engine, micro_batch_tokens: 256, recompute: true}
eval:
  every: 2
  prompts: 8
  samples: 4
  max_tokens: 32
  temperature: 0.5
  top_p: 0.5
  top_k: 5
  save_responses: true
  environment_kwargs: {opponent: self}
parallel: {expert: 2, pipeline: 2}
megatron: {bucket_size: 1000}
checkpoint: {every: 3, keep: 4, keep_best: reward, reset_optimizer: true}
logging: {tensorboard: false, wandb_project: tests, quantization_kl_every: 2}
launch:
  executor: slurm
  nodes: 3
  processes: 3
  device: cuda
  kernels: portable
  gpu_memory: 40.0
  env: {NCCL_DEBUG: INFO}
  timeout_minutes: 7
  slurm:
    account: team
    partition: batch
    qos: high
    constraint: h100
    memory: 100G
    sbatch: {gres: "gpu:3"}
    srun: {cpu-bind: none}
    setup: [module load gcc]
    retries: 4
    time: 1-00:00:00
    container: /images/rl.sqsh
    mounts: ["/runs:/runs"]
    requeues: 5
    save_seconds: 60
    ssh: {host: login.example.org, user: me, job_dir: /jobs, identity: /keys/me}
