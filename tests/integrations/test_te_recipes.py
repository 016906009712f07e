"""Our recipes on real Transformer Engine modules."""

import sys

import pytest
import torch

import nvfp4_rl.te
from nvfp4_rl import quantize
from nvfp4_rl.config.precision import Precision
from nvfp4_rl.errors import UserError
from nvfp4_rl.integrations.te_recipes import te_recipe
from tests.helpers import assert_near, assert_same_bits, randn


def dequantized(preset, tensor, scale):
    tensor = tensor.detach().cpu().float()
    if preset == "nvfp4_rl":
        return quantize(tensor, scale, four_over_six="mse", bound=256).dequantize()
    amax = tensor.abs().amax(1, keepdim=True) if scale == "token" else tensor.abs().max()
    gain = torch.tensor(448.0) / amax
    return (tensor * gain).clamp(-448, 448).to(torch.float8_e4m3fn).float() / gain


@pytest.mark.gpu
@pytest.mark.te
@pytest.mark.parametrize("counts", [[48], [5, 0, 43]], ids=["Linear", "GroupedLinear"])
@pytest.mark.parametrize("backward", ["dequantized", "original"])
@pytest.mark.parametrize("preset", ["nvfp4_rl", "fp8"])
def test_outputs_and_gradients_agree_with_the_reference(preset, backward, counts):
    import transformer_engine.pytorch as te

    grouped, options = len(counts) > 1, {"params_dtype": torch.bfloat16}
    module = te.GroupedLinear(len(counts), 128, 64, **options) if grouped else te.Linear(128, 64, **options)
    weights, biases = ([p for name, p in module.named_parameters() if kind in name] for kind in ("weight", "bias"))
    for bias in biases:
        bias.data.normal_(std=0.1)
    x, upstream = randn(48, 128, device="cuda"), torch.randn(48, 64).bfloat16()
    with te.autocast(recipe=nvfp4_rl.te.recipe(preset, backward=backward)):
        y = module(x, counts) if grouped else module(x)
    y.backward(upstream.to(y.device))

    rows = (tensor.detach().cpu().float().split(counts) for tensor in (x, y, x.grad, upstream))
    for weight, bias, x, y, grad_x, grad_y in zip(weights, biases, *rows, strict=True):
        used_x, used_weight = dequantized(preset, x, "token"), dequantized(preset, weight, "tensor")
        assert_near(y, used_x @ used_weight.T + bias.detach().cpu(), 2**-8)
        if backward == "original":
            used_x, used_weight = x, weight.detach().cpu().float()
        assert_near(grad_x, grad_y @ used_weight, 2**-7)
        assert_near(weight.grad, grad_y.T @ used_x, 2**-7)


@pytest.mark.gpu
@pytest.mark.te
def test_cached_weights_are_refreshed_in_the_first_micro_batch():
    import transformer_engine.pytorch as te

    module, x = te.Linear(128, 64, bias=False, params_dtype=torch.bfloat16), randn(3, 16, 128, device="cuda")
    recipe, outputs = nvfp4_rl.te.recipe(), []
    for first in (True, False, True):
        with te.autocast(recipe=recipe):
            outputs.append(module(x, is_first_microbatch=first))
        outputs[-1].sum().backward()
        module.weight.data.mul_(2)
    assert_same_bits(outputs[1], outputs[0])
    assert_same_bits(outputs[2], 4 * outputs[0])


@pytest.mark.gpu
@pytest.mark.te
@pytest.mark.parametrize(
    ("keys", "override", "error", "bounds"),
    [
        ({}, "dequantized", "MSE", (256, 256)),
        ({"four_over_six": "mae", "bound": {"activations": 448}}, "dequantized", "MAE", (448, 256)),
        ({"four_over_six": "none", "backward": "original"}, "high_precision", None, (448, 448)),
    ],
)
def test_on_blackwell_the_policy_gives_native_quantizers(keys, override, error, bounds):
    import transformer_engine.pytorch as te

    recipe = te_recipe("nvfp4", Precision(**keys), major_capability=10)
    inputs, weights, _ = te.quantization.RecipeState.create(recipe, mode="forward", num_quantizers=3).make_quantizers()
    assert recipe.backward_override == override
    for quantizer, per_token, bound in zip((inputs, weights), (True, False), bounds, strict=True):
        assert type(quantizer) is te.NVFP4Quantizer
        assert not (quantizer.with_rht or quantizer.stochastic_rounding or quantizer.with_2d_quantization)
        assert quantizer.row_scaled_nvfp4 == per_token
        assert (quantizer.nvfp4_4over6_err_mode if quantizer.nvfp4_use_4over6 else None) == error
        assert (quantizer.nvfp4_e4m3_max or 448) == bound


@pytest.mark.parametrize(
    ("preset", "keys", "message"),
    [
        ("nvfp4_rl", {}, "Transformer Engine is not installed"),
        ("nvfp4rl", {}, "Did you mean 'nvfp4_rl'"),
        ("fp8", {"backwards": "original"}, "precision.backwards: unknown key. Did you mean 'backward'"),
        ("bf16", {}, "BF16 needs no recipe"),
    ],
)
def test_clear_errors(monkeypatch, preset, keys, message):
    monkeypatch.setitem(sys.modules, "transformer_engine", None)
    with pytest.raises(UserError, match=message):
        nvfp4_rl.te.recipe(preset, **keys)


@pytest.mark.parametrize(("key", "value"), [("scale_search", "weights"), ("activations", "bf16")])
def test_what_a_recipe_cannot_express_is_refused(key, value):
    with pytest.raises(UserError, match=f"have no '{key}: {value}'"):
        te_recipe("nvfp4", Precision(**{key: value}), major_capability=9)
