"""Whole models on Hopper's back end, with its Triton kernels interpreted and its CUDA kernels emulated.

The batches are so small that every GEMM goes to our own kernel.
"""

import pytest
from triton.runtime.autotuner import Autotuner

from nvfp4_rl.backends.gpu.hopper import Hopper
from nvfp4_rl.backends.gpu.packed import HummingWeights
from nvfp4_rl.backends.reference import Reference
from nvfp4_rl.config.precision import Precision
from nvfp4_rl.engine.requests import Request
from nvfp4_rl.model.batch import pack
from tests.backends.emulator import emulate
from tests.backends.interpreted import CPU
from tests.backends.test_emulated import as_humming_stores
from tests.backends.test_hybrid_ops import SMALL, check_against_the_textbook
from tests.engine.test_exactness import largest_gap
from tests.engine.test_hybrids import poisoned
from tests.helpers import assert_near
from tests.models import FP8_MIXERS, GPT_OSS, QWEN3, QWEN3_5_MOE, random_model, random_tokens

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of overflows and NaN

HEADS = {"num_attention_heads": 8, "num_key_value_heads": 1, "num_experts_per_tok": 4}  # no rounding changes a route
FULL = QWEN3 | HEADS | {"head_dim": 128, "num_hidden_layers": 1}
RECURRENT = QWEN3_5_MOE | HEADS | {"head_dim": 256, "num_hidden_layers": 2}
RECURRENT["layer_types"] = ["linear_attention", "full_attention"]
WINDOWED = GPT_OSS | HEADS | {"head_dim": 64, "sliding_window": 4}


def on_hopper(monkeypatch):
    def as_operands(weights, q):
        return dict(zip(("weight", "weight_scale"), as_humming_stores(q, weights.shape[0]), strict=True))

    emulate(monkeypatch)
    monkeypatch.setattr(HummingWeights, "_as_operands", as_operands)
    monkeypatch.setattr(Hopper, "quantize", Reference(CPU).quantize)  # a program for each row of the weights is slow
    monkeypatch.setattr("nvfp4_rl.model.blueprint.select_backend", lambda device, exact, _: Hopper(device, exact))


@pytest.mark.parametrize(
    ("config", "precision"),
    [(FULL, FP8_MIXERS), (FULL, Precision(activations="bf16")), (RECURRENT, Precision()), (WINDOWED, FP8_MIXERS)],
)
def test_the_forward_is_the_references_and_the_sampler_has_no_gap(world, monkeypatch, config, precision):
    prompt = random_tokens(7)
    expected = random_model(world, config, precision)(pack([prompt], CPU))
    on_hopper(monkeypatch)
    model = random_model(world, config, precision)
    assert_near(model(pack([prompt], CPU)), expected, 0.1)
    assert largest_gap(model, poisoned(world, model, step_tokens=5).generate([Request(prompt, [1, 2], 2)])) == 0


def test_the_librarys_backward_of_the_delta_rule(monkeypatch):
    emulate(monkeypatch)
    monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [0.0])  # it then takes the first of its tiles
    check_against_the_textbook(Hopper(CPU), SMALL, [1, 70, 3])
