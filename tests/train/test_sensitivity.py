import numpy as np
import pytest
import torch

from nvfp4_rl.commands.sensitivity import choose, show_and_write
from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.precision import BF16, Precision
from nvfp4_rl.engine.requests import Request
from nvfp4_rl.jobs.planning import model_spec
from nvfp4_rl.model.batch import pack
from nvfp4_rl.precision.plan import resolve
from nvfp4_rl.train.packing import Sample
from nvfp4_rl.train.passes import Passes
from nvfp4_rl.train.sensitivity import harm_by_projection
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
    harms = harm_by_projection(
        model, Passes(world, 1024), [Sample(np.array(c.tokens), np.arange(1, 41)) for c in group]
    )

    def distribution(model):
        return model.logits(model(pack([c.tokens[:-1] for c in group], world.device))[:, 0]).log_softmax(1)

    exact = distribution(build(BF16))
    assert max(harms.values()) > 10 * min(harms.values())
    for weight, harm in harms.items():
        alone = distribution(build(Precision(experts="bf16", overrides=[{"match": weight.label, "format": "nvfp4"}])))
        assert harm == pytest.approx(torch.kl_div(alone, exact, log_target=True).sum(1).mean().item(), rel=0.3)


def test_the_written_file_is_a_policy_within_the_budget(tmp_path):
    recipe = load_recipe("quickstart.yaml", ["precision.overrides=[]"])
    model = model_spec(recipe)
    weights = [choice.weight for choice in resolve(recipe.precision, model).quantized]  # of sizes 2, 1, 2 and 1
    harms = dict(zip(weights, [3.0, 0.1, 1.0, 2.0], strict=True))
    assert choose(harms, 0.4, whole_layers=False) == [weights[3], weights[1]]
    assert choose(harms, 0.5, whole_layers=True) == weights[:2]

    show_and_write(harms, 0.5, False, tmp_path / "kept.yaml")
    (tmp_path / "mine.yaml").write_text("extends: [recipes/quickstart.yaml, kept.yaml]")
    quantized = resolve(load_recipe(tmp_path / "mine.yaml").precision, model).quantized
    assert [choice.weight for choice in quantized] == weights[1:3]
