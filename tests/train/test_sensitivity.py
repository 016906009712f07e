import numpy as np
import pytest
import torch

from nvfp4_rl.config.precision import BF16, Precision
from nvfp4_rl.engine.requests import Request
from nvfp4_rl.model.batch import pack
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.samples import Sample
from nvfp4_rl.train.sensitivity import estimate_harms
from tests.models import QWEN3, random_model, sampler_for


def test_the_estimate_is_near_the_kl_of_quantizing_each_projection_alone(world):
    config = QWEN3 | {"num_experts_per_tok": 4, "initializer_range": 0.05}  # no routing to flip

    def build(precision):
        model = random_model(world, config, precision)
        model.decoder.layers[1].mlp.experts.linear_fc2.weight.data *= 0.2
        model.refresh()
        return model.requires_grad_(False)

    model = build(Precision())
    (group,) = sampler_for(world, model, max_batch=64).generate([Request([1], list(range(64)), 40)])
    samples = [Sample(np.array(c.tokens), np.arange(1, 41)) for c in group]
    harms = estimate_harms(model, MicroBatchRunner(world, 1024), samples).values

    def distribution(model):
        return model.logits(model(pack([c.tokens[:-1] for c in group], world.device))[:, 0]).log_softmax(1)

    exact = distribution(build(BF16))
    assert max(harms.values()) > 10 * min(harms.values())
    for weight, harm in harms.items():
        alone = distribution(build(Precision(experts="bf16", overrides=[{"match": weight.label, "format": "nvfp4"}])))
        assert harm == pytest.approx(torch.kl_div(alone, exact, log_target=True).sum(1).mean().item(), rel=0.3)
