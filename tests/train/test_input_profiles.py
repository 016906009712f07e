import numpy as np
import torch

from nvfp4_rl.checkpoint.huggingface import load_huggingface
from nvfp4_rl.config.precision import BF16
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.quant.input_profile import PARTS, profile_of, sketch
from nvfp4_rl.train.input_profiles import measure_input_profiles
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.samples import Sample
from tests.helpers import assert_near
from tests.models import QWEN3, blueprint_for, random_tokens, reference_model


def test_the_profiles_are_those_of_each_experts_rows_in_transformers(world, tmp_path):
    config = QWEN3 | {"num_hidden_layers": 1}
    theirs = reference_model(config)
    theirs.save_pretrained(tmp_path)
    ours = LanguageModel(blueprint_for(world, config, BF16), world.pg_collection)
    load_huggingface(ours, tmp_path)
    tokens = random_tokens(41)
    weights = [weight for weight, _ in ours.named_weights() if weight.is_routed]
    samples = [Sample(np.array(tokens), np.arange(30, 41))]  # the prompt counts too
    gate_up, down = measure_input_profiles(ours, MicroBatchRunner(world, 64), samples, weights).values()

    experts, seen = theirs.model.layers[0].mlp.experts, []
    experts.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    theirs(torch.tensor([tokens[:-1]]))
    x, chosen, _ = seen
    inputs = [x[(chosen == expert).any(1)] for expert in range(4)]
    halves = [(rows @ weight.T).chunk(2, 1) for rows, weight in zip(inputs, experts.gate_up_proj, strict=True)]
    activations = [torch.nn.functional.silu(gate) * up for gate, up in halves]
    for profile, by_expert in [(gate_up, inputs), (down, activations)]:
        prior = sketch(torch.cat(by_expert).detach()) / sum(map(len, by_expert))
        means = torch.stack([(sketch(rows.detach()) + 16 * prior) / (len(rows) + 16) for rows in by_expert])
        for part, expected in zip(profile.split(PARTS, 2), profile_of(means).split(PARTS, 2), strict=True):
            assert_near(part, expected, 0.03)
