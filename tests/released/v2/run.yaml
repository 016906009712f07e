# An adapter on a pretrained stage, with a scale search, a KL term and a best checkpoint.
extends: recipes/precision/nvfp4_search.yaml
output_dir: run
steps: 2
model:
  tokenizer: bytes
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
lora: {rank: 4}
pretrain: {steps: 2, data: generated:addition, batch_size: 4}
data: {path: generated:addition, reward: checksum, chat_template: false, max_prompt_tokens: 16}
algorithm: {kl: 0.1}
optimizer: {lr: 1e-2}
rollout: {prompts: 4, samples: 4, max_tokens: 6}
eval: {every: 2, prompts: 4}
checkpoint: {keep: 1, keep_best: accuracy}
logging: {tensorboard: false}
launch: {device: cpu}
