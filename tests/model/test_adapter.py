import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from nvfp4_rl.config.precision import Precision
from nvfp4_rl.config.recipe import Lora
from nvfp4_rl.engine.requests import Request
from nvfp4_rl.families.adapters import adapters_of
from nvfp4_rl.families.registry import describe
from nvfp4_rl.model import adapter
from nvfp4_rl.model.batch import pack
from nvfp4_rl.model.projection import current_weight
from nvfp4_rl.rollout.weight_updates import update_sampler
from tests.helpers import assert_near, assert_same_bits
from tests.models import DEEPSEEK, GRANITE, MIXED, QWEN2, QWEN3, adapted_model, random_model, random_tokens, sampler_for


def logprobs(model, tokens):
    device = model.blueprint.device
    hidden = model(pack([tokens[:-1]], device))[:, 0]
    return model.logprobs(hidden, torch.tensor(tokens[1:], device=device), 1.0)[0]


def test_the_sizes_are_those_that_tinker_lists_for_qwen3_30b():
    config = QWEN3 | {"num_hidden_layers": 48, "hidden_size": 2048, "num_experts": 128, "moe_intermediate_size": 768}
    experts = [f.size for name, f in adapters_of(describe(config), Lora(rank=1)).items() if ".experts." in name]
    # It has 14.45M, with an A each for gate and up, where ours have one.
    assert sum(experts) + 48 * 2048 == pytest.approx(14.45e6, rel=1e-3)


def test_a_merge_by_hand(device):
    base = torch.tensor([[[1.0, 2.0]], [[3.0, 4.0]]]).bfloat16()
    a, b = (torch.tensor(values).bfloat16().to(device) for values in ([[[1.0, -1.0]]], [[[1.0]], [[0.25]]]))
    merged = adapter.merge(base, a, b, 2.0, torch.empty_like(base, device=device))
    assert merged.tolist() == [[[3, 0]], [[3.5, 3.5]]]


@given(st.integers(1, 9), st.integers(1, 3000), st.booleans())
def test_no_size_of_the_pieces_changes_a_merge(experts, at_a_time, shared):
    base, a, b = (torch.randn(shape).bfloat16() for shape in [(experts, 24, 16), (experts, 8, 16), (experts, 24, 8)])
    a = a[:1] if shared else a
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adapter, "_MERGED_AT_A_TIME", at_a_time)
        merged = adapter.merge(base, a, b, 0.5, torch.empty_like(base))
    assert_same_bits(merged, (base.double() + 0.5 * b.double() @ a.double()).float().bfloat16())


@pytest.mark.gpu
def test_a_gpu_merges_to_the_bits_of_a_cpu():
    base, a, b = ((torch.randn(shape) * 0.02).bfloat16() for shape in [(8, 1536, 2048), (1, 32, 2048), (8, 1536, 32)])
    on_the_gpu = adapter.merge(base, a.cuda(), b.cuda(), 1.0, torch.empty_like(base, device="cuda"))
    assert_same_bits(on_the_gpu, adapter.merge(base, a, b, 1.0, torch.empty_like(base)))


@pytest.mark.parametrize(
    ("config", "recompute"), [(QWEN2, False), (GRANITE, True), (DEEPSEEK, True)], ids=["qwen2", "granite", "deepseek"]
)
@pytest.mark.parametrize("share_factors", [False, True])
def test_it_computes_the_merged_model_and_its_gradients_by_the_chain_rule(world, config, recompute, share_factors):
    model = adapted_model(world, config, share_factors=share_factors, recompute=recompute)
    merged, tokens = random_model(world, config), random_tokens(90)
    whole = {weight: module.weight for weight, module in merged.named_weights()}
    for weight, module in model.named_weights():
        whole[weight].data.copy_(current_weight(module))
    merged.refresh()
    actual, expected = logprobs(model, tokens), logprobs(merged, tokens)
    assert_same_bits(actual, expected)

    (actual.sum() + expected.sum()).backward()
    for weight, each in model.named_adapters():
        a, b = (factor.detach().double().requires_grad_() for factor in (each.lora_a, each.lora_b))
        (2 * b @ a).view(weight.shape).backward(whole[weight].grad.double())
        assert_near(each.lora_a.grad, a.grad, 0.02)
        assert_near(each.lora_b.grad, b.grad, 0.02)
    with_gradients = {name.rpartition(".")[2] for name, p in model.named_parameters() if p.grad is not None}
    assert with_gradients == {"lora_a", "lora_b"}


def test_the_backward_forms_no_gradient_of_a_whole_weight(world):
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function in (torch.ops.aten.zeros_like.default, torch.ops.aten.addmm_.default):
                shapes.add(result.shape[-2:])
            return result

    for build, narrow_only in [(random_model, False), (adapted_model, True)]:
        shapes, loss = set(), logprobs(build(world), random_tokens(20)).sum()
        with Shapes():
            loss.backward()
        assert shapes and ((256, 128) not in shapes) == narrow_only


def test_without_adapters_it_is_the_base_and_afterwards_itself(world):
    model, tokens = adapted_model(world), random_tokens(30)
    with torch.no_grad():
        before = logprobs(model, tokens)
        with model.as_it_began():
            assert_same_bits(logprobs(model, tokens), base := logprobs(random_model(world), tokens))
        assert_same_bits(logprobs(model, tokens), before)
    assert (before - base).abs().mean() > 0.05


def test_the_base_is_on_the_host_and_pinned_beside_a_gpu(world):
    model = adapted_model(world)
    bases = [module.weight for _, module in model.named_weights() if getattr(module, "adapter", None)]
    assert len(bases) == 8
    assert all(base.device.type == "cpu" and base.is_pinned() == (world.device.type == "cuda") for base in bases)


@pytest.mark.parametrize("precision", [MIXED, Precision()], ids=["mixed", "nvfp4"])
@pytest.mark.parametrize("borrows_weights", [False, True])
def test_the_sampler_follows_each_update_exactly(world, precision, borrows_weights):
    model, seen = adapted_model(world, precision=precision), []
    sampler = sampler_for(world, model, borrows_weights=borrows_weights, releasable=True)
    for version in (1, 2):
        [[completion]] = sampler.generate([Request([1, 2], [7], 20)])
        assert logprobs(model, completion.tokens)[1:].tolist() == completion.logprobs
        seen.append(completion.logprobs)
        sampler.release()
        for _, each in model.named_adapters():
            each.lora_b.data.neg_()
        model.refresh()
        update_sampler(sampler, model, version)
    assert seen[0] != seen[1]


def test_a_sampler_that_borrows_has_no_weights_of_its_own(world):
    model = adapted_model(world)
    lent = {tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())}
    lent |= {current_weight(module).data_ptr() for _, module in model.named_weights() if not hasattr(module, "packed")}
    borrower = sampler_for(world, model, borrows_weights=True).model
    assert {tensor.data_ptr() for tensor in (*borrower.parameters(), *borrower.buffers())} <= lent
