# Every key of the release, each with a value that is not its default wherever another one is allowed.
output_dir: /runs/every-key
seed: 7
steps: 5
self_check: true
model:
  path: some/model
  config: {rope_theta: 500.0}
  tokenizer: bytes
  freeze: [{match: lm_head, layers: null}]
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
  eval_path: other/problems
  holdout: 0.5
  subset: main
  prompt_column: q
  answer_column: a
  instruction: Be brief.
  chat_template: false
  chat_template_kwargs: {enable_thinking: true}
  max_prompt_tokens: 64
  reward: exact
  environment: nim
  environment_kwargs: {opponent: random}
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
  exact: false
  precision: *precision
  replay_routing: true
  audit: true
  max_staleness: 2
  sampler_ranks: 1
  max_in_flight: 12
  max_batch: 8
  cache_tokens: 1024
  release_memory: true
trainer: {spec: transformer_engine, micro_batch_tokens: 256, recompute: true}
eval: {every: 2, prompts: 8, samples: 4, temperature: 0.5, environment_kwargs: {opponent: self}}
parallel: {expert: 2, pipeline: 2}
megatron: {bucket_size: 1000}
checkpoint: {every: 3, keep: 4, reset_optimizer: true}
logging: {tensorboard: false, wandb_project: tests}
launch:
  executor: slurm
  nodes: 3
  processes: 3
  device: cuda
  slurm:
    account: team
    partition: batch
    time: 1-00:00:00
    container: /images/rl.sqsh
    mounts: ["/runs:/runs"]
    requeues: 5
    save_seconds: 60
    ssh: {host: login.example.org, user: me, job_dir: /jobs, identity: /keys/me}
