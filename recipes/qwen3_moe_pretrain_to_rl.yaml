# The flagship recipe with a stage of next-token training on your own corpus before it, in the same layout.
# Name the corpus when you launch: pretrain.data=/shared/corpus_text_document.idx
extends: qwen3_moe_nvfp4_rl.yaml
output_dir: runs/qwen3-pretrain-to-rl

pretrain:
  steps: 2000
  sequence_length: 4096
  batch_size: 256
  balance_loss: 0.001
  checkpoint_every: 100
  precision: nvfp4_rl
  optimizer: {lr: 1e-5, warmup_steps: 100, betas: [0.9, 0.95]}
