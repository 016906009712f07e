"""Adapters with frozen projections, merged by PEFT itself."""

import copy
import warnings

import pytest
import torch
from safetensors.torch import save_file

from nvfp4_rl.checkpoint.huggingface import Naming, huggingface_reader
from nvfp4_rl.checkpoint.peft import write_peft
from nvfp4_rl.config.recipe import Lora
from nvfp4_rl.families.adapters import adapters_of
from nvfp4_rl.families.registry import describe
from nvfp4_rl.families.weights import weights_of
from tests.models import (
    DEEPSEEK,
    DENSE,
    GLM,
    LLAMA,
    MIXTRAL,
    MOONLIGHT,
    QWEN2,
    QWEN2_DENSE,
    QWEN3,
    QWEN3_5,
    QWEN3_NEXT,
    multimodal,
    reference_model,
)

peft = pytest.importorskip("peft")

LORA = Lora(rank=4, alpha=8)


def subsets(names):
    """Each projection alone and left out, each layer alone, and a few at random."""
    parts = {name.split(".", 3)[3] for name in names if ".mlp." in name} | {"self_attention", "layers.1."}
    chosen = [[name for name in names if (part in name) == alone] for part in parts for alone in (True, False)]
    return chosen + [[name for name in names if torch.rand(()) < 0.5] for _ in range(3)]


@pytest.mark.parametrize(
    "config",
    [
        QWEN3,
        QWEN2,
        MIXTRAL,
        GLM,
        DEEPSEEK,
        MOONLIGHT,
        DENSE,
        QWEN2_DENSE,
        LLAMA,
        QWEN3_NEXT,
        multimodal(QWEN3_5),
    ],
    ids=lambda config: config["model_type"],
)
@pytest.mark.long
def test_peft_merges_the_update_of_any_subset_of_projections(tmp_path, config):
    base = reference_model(config)
    base.save_pretrained(tmp_path / "base")
    base.config.save_pretrained(tmp_path / "merged")
    spec = describe(config)
    weights, adapters = weights_of(spec), adapters_of(spec, LORA)
    with huggingface_reader(tmp_path / "base", spec) as read:
        before = {name: read(weight).float() for name, weight in weights.items()}
    factors = {
        name: [torch.randn(each.a).bfloat16(), torch.randn(each.b).bfloat16()] for name, each in adapters.items()
    }

    for trained in subsets(adapters):
        tensors = {}
        for name, weight in weights.items():
            update = 2 * (factors[name][1].float() @ factors[name][0].float()) if name in trained else torch.zeros(())
            tensors |= Naming(spec.spelling).split(weight, (before[name] + update).view(weight.shape))
        save_file(
            tensors | {name: each for name, each in base.state_dict().items() if "visual" in name},
            tmp_path / "merged/model.safetensors",
        )
        expected = type(base).from_pretrained(tmp_path / "merged")

        write_peft(lambda name, _: factors[name], tmp_path, spec, {n: adapters[n] for n in trained}, LORA, None, None)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*missing adapter keys")
            actual = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path).merge_and_unload()
        torch.testing.assert_close(dict(actual.named_parameters()), dict(expected.named_parameters()))
