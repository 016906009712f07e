"""One rank of `test_long_sequences.py`. In FP32, rounding hides no mistake in a gradient."""

import numpy as np
import torch

from nvfp4_rl.patches import cpu_without_fused

cpu_without_fused.apply()

from nvfp4_rl.config.precision import BF16
from nvfp4_rl.config.recipe import Parallel
from nvfp4_rl.distributed.world import Rendezvous, start_world
from nvfp4_rl.model.batch import pack
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.samples import Sample
from tests.helpers import assert_near
from tests.models import DEEPSEEK, GPT_OSS, QWEN3_5, random_model

rng = np.random.default_rng(0)
prompt = rng.integers(0, 67, 260)
SAMPLES = [Sample(np.append(prompt, rng.integers(0, 67, count)), 260 + np.arange(count)) for count in (5, 40)]
SAMPLES.append(Sample(prompt[:9], np.arange(1, 9)))

with start_world(Rendezvous.of_job(), Parallel(context=3), "cpu") as world:
    for config in (DEEPSEEK, GPT_OSS, QWEN3_5 | {"linear_num_key_heads": 3, "linear_num_value_heads": 6}):
        shared, plain = (random_model(world, config, BF16, dtype=torch.float32) for _ in range(2))
        MicroBatchRunner(world, 400).backward(shared, SAMPLES, lambda scores, _: (scores["logprobs"].sum(), {}))
        for sample in SAMPLES:
            hidden = plain(pack([sample.tokens[:-1]], world.device))[sample.loss_positions - 1, 0]
            plain.logprobs(hidden, torch.tensor(sample.tokens[sample.loss_positions]), 1.0)[0].sum().backward()
        for parameter, expected in zip(shared.parameters(), plain.parameters(), strict=True):
            if expected.requires_grad:
                torch.distributed.all_reduce(parameter.grad)
                assert_near(parameter.grad, expected.grad, 1e-5)
