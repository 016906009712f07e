import math

import numpy as np
import pytest
import torch

from nvfp4_rl.config.precision import BF16, Precision
from nvfp4_rl.model.batch import pack
from nvfp4_rl.train.divergence import Divergence, Estimate
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.samples import Sample
from tests.helpers import assert_same_bits
from tests.models import GRANITE, adapted_model, random_model, random_tokens


@pytest.mark.parametrize("build", [random_model, adapted_model])
def test_it_equals_the_divergence_between_models_that_are_built_apart(world, build):
    samples = [Sample(np.array(random_tokens(length)), np.arange(4, length)) for length in (9, 30, 17, 25)]
    first_in_bf16 = Precision(overrides=[{"layers": 0, "format": "bf16"}])

    @torch.no_grad()
    def distributions(precision):
        model = build(world, GRANITE, precision)
        states = (model(pack([sample.tokens[:-1]], world.device))[3:, 0] for sample in samples)
        return [torch.distributions.Categorical(logits=model.logits(each).double() / (6 * 0.5)) for each in states]

    model = build(world, GRANITE, Precision())
    divergence = Divergence(model, MicroBatchRunner(world, micro_batch_tokens=40, temperature=0.5), samples)
    first_layer = [choice.weight for choice in model.blueprint.plan.quantized if choice.weight.layer == 0]
    for in_bf16, precision in [(first_layer, first_in_bf16), ([], Precision())]:
        pairs = zip(distributions(BF16), distributions(precision), strict=True)
        expected = [torch.distributions.kl_divergence(*pair).sum().item() for pair in pairs]
        assert divergence.sums(in_bf16).tolist() == pytest.approx(expected, rel=0.01)
    assert divergence.tokens.tolist() == [5, 26, 13, 21]


def test_standard_errors_by_hand():
    """With equal groups, it is the standard deviation of their means over the root of their number."""
    equal = Estimate.ratio(torch.tensor([2.0, 4.0, 6.0]), torch.tensor([2, 2, 2]))
    assert (equal.value, equal.error) == pytest.approx((2, 1 / math.sqrt(3)))
    assert Estimate.ratio(torch.tensor([3.0, 30.0]), torch.tensor([1, 10])) == Estimate(3, 0)
    assert Estimate.ratio(torch.tensor([3.0]), torch.tensor([2])) == Estimate(1.5, math.inf)


def test_a_failed_pass_leaves_no_projection_unquantized(world):
    model = random_model(world, GRANITE, Precision())
    batch = pack([random_tokens(9)], world.device)
    before = model(batch)
    with pytest.raises(torch.OutOfMemoryError), model.unquantized([weight for weight, _ in model.named_weights()]):
        raise torch.OutOfMemoryError
    assert_same_bits(model(batch), before)
