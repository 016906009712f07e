# The quickstart on a small Qwen3.5, in the multimodal layout and with the head sizes that vLLM has kernels for.
extends: recipes/precision/nvfp4_rl.yaml
output_dir: runs/small_qwen3_5
steps: 80

model:
  tokenizer: bytes
  config:
    model_type: qwen3_5_moe
    vision_config: {depth: 1, hidden_size: 64, intermediate_size: 64, num_heads: 1, out_hidden_size: 128}
    text_config:
      model_type: qwen3_5_moe_text
      vocab_size: 257
      num_hidden_layers: 2
      full_attention_interval: 2
      hidden_size: 128
      num_attention_heads: 2
      num_key_value_heads: 1
      head_dim: 256
      linear_num_key_heads: 1
      linear_num_value_heads: 2
      linear_key_head_dim: 64
      linear_value_head_dim: 64
      num_experts: 4
      num_experts_per_tok: 2
      moe_intermediate_size: 128
      shared_expert_intermediate_size: 128
      max_position_embeddings: 4096
      initializer_range: 0.06

pretrain:
  steps: 800
  data: generated:addition
  batch_size: 64
  optimizer: {lr: 2e-3, warmup_steps: 20, betas: [0.9, 0.95]}

data: {path: generated:addition, reward: exact, chat_template: false, max_prompt_tokens: 120}
optimizer: {lr: 1e-4}
rollout: {prompts: 16, samples: 8, max_tokens: 6}
eval: {prompts: 500, save_responses: true}
