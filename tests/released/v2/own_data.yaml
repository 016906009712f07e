# A user's own file and reward, and the defaults that have changed since: no `precision`, and PPO's lambda.
output_dir: own_data
steps: 2
model:
  tokenizer: bytes
  config:
    model_type: qwen3_moe
    vocab_size: 257
    num_hidden_layers: 1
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
data: {path: problems.jsonl, reward: "reward.py:reward", holdout: 0.2, chat_template: false, max_prompt_tokens: 32}
algorithm: {name: ppo}
optimizer: {lr: 1e-2}
rollout: {prompts: 4, samples: 4, max_tokens: 6}
checkpoint: {keep: 1}
logging: {tensorboard: false}
launch: {device: cpu}
