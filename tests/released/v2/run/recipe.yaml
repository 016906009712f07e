output_dir: /tmp/release/run
seed: 1
steps: 2
self_check: false
model:
  path: null
  revision: null
  config:
    model_type: qwen3_moe
    vocab_size: 257
    num_hidden_layers: 2
    hidden_size: 16
    num_attention_heads: 2
    num_key_value_heads: 1
    head_dim: 8
    num_experts: 2
    num_experts_per_tok: 2
    moe_intermediate_size: 16
    max_position_embeddings: 256
    tie_word_embeddings: true
    initializer_range: 0.1
  tokenizer: bytes
  tokenizer_revision: null
  freeze: []
lora:
  rank: 4
  alpha: null
  share_factors: true
pretrain:
  steps: 2
  data: "generated:addition"
  sequence_length: 4096
  checkpoint_every: 1000
  batch_size: 4
  balance_loss: 0.01
  optimizer:
    lr: 0.001
    schedule: cosine
    warmup_steps: 0
    betas:
    - 0.9
    - 0.98
    eps: 1.0e-08
    weight_decay: 0.1
    clip_grad: 1.0
    spike_factor: 10.0
    skip_spikes: false
    offload: false
  precision:
    experts: bf16
    activations: quantized
    activation_scale: token
    four_over_six: mse
    scale_search: none
    bound:
      weights: 256
      activations: 256
    weight_block: 1x16
    backward: dequantized
    hadamard: false
    stochastic_rounding: false
    weight_decay: false
    overrides: []
data:
  path: "generated:addition"
  revision: null
  split: null
  eval_path: null
  eval_revision: null
  eval_split: null
  holdout: 0.05
  subset: null
  prompt_column: null
  prompt_template: null
  answer_column: null
  raw_answers: false
  system_prompt: null
  instruction: ""
  chat_template: false
  chat_template_kwargs: {}
  date: '2027-01-01'
  max_prompt_tokens: 16
  reward: checksum
  reward_weights: null
  environment: null
  environment_kwargs: {}
  concurrency: 64
  timeout: 600.0
  on_error: fail
  max_failed_share: 0.5
precision:
  experts: nvfp4
  activations: quantized
  activation_scale: token
  four_over_six: mse
  scale_search: all
  bound:
    weights: 256
    activations: 256
  weight_block: 1x16
  backward: dequantized
  hadamard: false
  stochastic_rounding: false
  weight_decay: false
  overrides:
  - match: null
    layers: "last 15%"
    format: bf16
algorithm:
  name: grpo
  baseline: mean
  normalize: true
  ratio: token
  clip_low: 0.2
  clip_high: 0.28
  dual_clip: 10.0
  average: token
  mini_batches: 1
  epochs: 1
  kl: 0.1
  entropy: 0.0
  drop_uniform_groups: false
  max_refills: 10
  overlong_tokens: 0
  overlong_penalty: 1.0
  importance:
    mode: truncate
    level: token
    bounds:
    - 0.5
    - 2.0
  value:
    lr: 0.0001
    weight: 0.5
    clip: 0.5
    gamma: 1.0
    gae_lambda: 0.95
optimizer:
  lr: 0.01
  schedule: constant
  warmup_steps: 0
  betas:
  - 0.9
  - 0.98
  eps: 1.0e-08
  weight_decay: 0.1
  clip_grad: 1.0
  spike_factor: 10.0
  skip_spikes: false
  offload: false
rollout:
  prompts: 4
  samples: 4
  max_tokens: 6
  max_episode_tokens: null
  temperature: 1.0
  stop_tokens: []
  stop_strings: []
  exact: true
  precision: null
  replay_routing: false
  audit: false
  max_staleness: 0
  sampler_ranks: null
  max_in_flight: null
  expert_parallel: 1
  max_batch: 256
  cache_tokens: null
  release_memory: false
trainer:
  spec: nvfp4_rl
  micro_batch_tokens: 8192
  recompute: false
eval:
  every: 2
  prompts: 4
  samples: 1
  max_tokens: null
  temperature: 0.0
  top_p: null
  top_k: null
  save_responses: false
  environment_kwargs: {}
parallel:
  expert: 1
  pipeline: 1
megatron: {}
checkpoint:
  every: 50
  keep: 1
  keep_best: accuracy
  reset_optimizer: false
logging:
  tensorboard: false
  wandb_project: null
  quantization_kl_every: 0
launch:
  executor: local
  nodes: 1
  processes: 1
  device: cpu
  kernels: auto
  gpu_memory: null
  env: {}
  timeout_minutes: null
  slurm:
    account: null
    partition: null
    qos: null
    constraint: null
    memory: "0"
    time: "4:00:00"
    container: null
    mounts: []
    sbatch: {}
    srun: {}
    setup: []
    requeues: null
    retries: 2
    save_seconds: 300
    ssh: null
