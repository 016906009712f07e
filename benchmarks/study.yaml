# The base of `python -m benchmarks.study`: a pretrained model, a task that it never masters, and four updates a step.
extends: recipes/smollm2_word_problems.yaml
steps: 64

data: {eval_path: generated:word_problems}
algorithm: {mini_batches: 4}
rollout:
  prompts: 16
  samples: 8
  max_tokens: 128
  cache_tokens: 131072   # the default grows with the problems in flight
trainer: {micro_batch_tokens: 8192}
eval: {every: 16, temperature: 0.7, save_responses: false}
