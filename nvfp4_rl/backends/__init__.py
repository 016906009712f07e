"""The model's operations: one interface, a reference in plain PyTorch, and what each chip runs.

In an exact back end every forward operation obeys one rule: a token's result does not depend on what else is in the
batch.

- On Hopper, tensor cores add 16 terms at a time in a fixed way. A product is therefore the same for any
  tile shape, as long as one program walks the whole inner dimension in order. Other sums belong to one
  row, and one compiled kernel serves every batch size. With another PyTorch or Triton than the measured
  one, a job first runs `start_check.py`.
- Other GPUs use one tensor-core instruction for all tiles of a kernel. A job there always runs that check.
- Under the reference, the BLAS picks its order of summation from the shape. Sums and transcendental functions
  therefore run in FP64 and are rounded once, far above the bits in which the orders differ.

Backward operations are free of the rule.
"""
