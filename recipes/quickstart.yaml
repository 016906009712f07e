# The whole method in a few minutes, on a CPU or one GPU, with no download.
# A small Qwen3-MoE is pretrained on additions that mostly drop their carries. RL then teaches it to carry.
extends: precision/nvfp4_rl.yaml
output_dir: runs/quickstart
steps: 80

model:
  tokenizer: bytes
  config:
    model_type: qwen3_moe
    vocab_size: 257
    num_hidden_layers: 2
    hidden_size: 128
    num_attention_heads: 4
    num_key_value_heads: 2
    head_dim: 32
    num_experts: 4
    num_experts_per_tok: 2
    moe_intermediate_size: 128
    norm_topk_prob: true
    max_position_embeddings: 4096
    initializer_range: 0.06

pretrain:
  steps: 800
  data: generated:addition
  batch_size: 64
  optimizer: {lr: 2e-3, warmup_steps: 20, betas: [0.9, 0.95]}

data:
  path: generated:addition
  reward: exact
  chat_template: false
  max_prompt_tokens: 120

optimizer: {lr: 1e-4}
rollout: {prompts: 16, samples: 8, max_tokens: 6}
eval: {prompts: 500}
