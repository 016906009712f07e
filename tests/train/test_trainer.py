import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4_rl.config.precision import Precision
from nvfp4_rl.config.recipe import Optimizer
from nvfp4_rl.model.batch import pack
from nvfp4_rl.train.megatron_settings import megatron_settings
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.packing import split
from nvfp4_rl.train.samples import Sample
from nvfp4_rl.train.trainer import Trainer, lr_scale
from tests.helpers import assert_near
from tests.models import GRANITE, QWEN3, random_model, random_tokens


def samples(lengths=(9, 30, 17)):
    return [Sample(np.array(random_tokens(length)), np.arange(1, length)) for length in lengths]


def likelihood(scale=1.0):
    return lambda scores, _: (-scores["logprobs"].sum() * scale, {})


def weights_of(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def changed(model, before):
    return {name for name, parameter in model.named_parameters() if not torch.equal(parameter, before[name])}


@pytest.mark.parametrize("config", [QWEN3, GRANITE], ids=["untied", "tied"])
def test_gradients_in_megatrons_buffers_equal_autograd_under_any_split(world, config):
    data, plain = samples(), random_model(world, config)
    batch = pack([sample.tokens[:-1] for sample in data], world.device)
    targets = torch.tensor(np.concatenate([sample.tokens[1:] for sample in data]), device=world.device)
    (-plain.logprobs(plain(batch)[:, 0], targets, 1.0)[0].sum()).backward()
    for micro_batch_tokens in (1, 1000):
        model = random_model(world, config)
        Trainer(model, MicroBatchRunner(world, micro_batch_tokens), Optimizer(clip_grad=0)).step(data, likelihood())
        for parameter, expected in zip(model.parameters(), plain.parameters(), strict=True):
            assert_near(parameter.main_grad, expected.grad, 0.02)


def test_frozen_parameters_stay_and_quantized_weights_follow_the_update(world):
    model = random_model(world).requires_grad_(False)
    down = model.decoder.layers[0].mlp.experts.linear_fc2.requires_grad_(True)
    before, codes = weights_of(model), down.quantized.codes.clone()
    Trainer(model, MicroBatchRunner(world, 64), Optimizer(lr=1e-2)).step(samples(), likelihood())
    assert changed(model, before) == {"decoder.layers.0.mlp.experts.linear_fc2.weight"}
    assert not torch.equal(down.quantized.codes, codes)


@pytest.mark.parametrize("decay_quantized", [False, True])
def test_weight_decay(world, decay_quantized):
    model = random_model(world, precision=Precision(weight_decay=decay_quantized))
    before = weights_of(model)
    Trainer(model, MicroBatchRunner(world, 64), Optimizer(lr=0.5, weight_decay=0.5)).step(samples(), likelihood(0.0))
    for name, parameter in model.named_parameters():
        decays = parameter.ndim > 1 and (decay_quantized or ".experts." not in name)
        assert_near(parameter, before[name] * (0.75 if decays else 1))


def test_a_non_finite_gradient_never_reaches_the_weights(world):
    model = random_model(world)
    trainer, before = Trainer(model, MicroBatchRunner(world, 64), Optimizer(lr=1e-2)), weights_of(model)

    def finite_loss_with_infinite_gradient(scores, _):
        return (scores["logprobs"] - scores["logprobs"].detach()).sqrt().sum(), {}

    assert trainer.step(samples(), likelihood(torch.nan))["skipped"]
    assert trainer.step(samples(), finite_loss_with_infinite_gradient)["skipped"]
    with pytest.raises(FloatingPointError, match="3 times in a row"):
        trainer.step(samples(), likelihood(torch.inf))
    assert not changed(model, before)
    assert not trainer.step(samples(), likelihood())["skipped"]
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("skip", [False, True])
def test_a_spike_names_the_weights_behind_it(world, skip):
    model, data = random_model(world), samples((9,))
    trainer = Trainer(model, MicroBatchRunner(world, 64), Optimizer(lr=1e-3, skip_spikes=skip))
    assert not any(trainer.step(data, likelihood())["spike"] for _ in range(6))
    before = weights_of(model)
    model.decoder.layers[1].pre_mlp_layernorm.weight.register_hook(lambda grad: grad * 1e4)
    result = trainer.step(data, likelihood())
    culprit, norm = next(iter(result["spike"].items()))
    assert (culprit, norm) == ("model.layers.1.post_attention_layernorm", pytest.approx(result["grad_norm"], rel=0.01))
    assert result["skipped"] == skip == (not changed(model, before))


def test_the_balance_loss_is_the_switch_transformers(world):
    model, inputs = random_model(world), []
    last = model.decoder.layers[-1].mlp
    last.register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach().float()))
    router = last.router.weight.detach().float().requires_grad_()
    Trainer(model, MicroBatchRunner(world, 64, balance_loss=0.5), Optimizer(clip_grad=0)).step(
        samples((40,)), likelihood(0.0)
    )
    logits = inputs[0] @ router.T
    shares = torch.bincount(logits.topk(2).indices.flatten(), minlength=4) / (2 * len(logits))
    (0.5 * 4 * (shares * logits.softmax(1).mean(0)).sum()).backward()
    assert_near(last.router.weight.main_grad, router.grad)


def test_learning_rate_schedule():
    settings = Optimizer(schedule="cosine", warmup_steps=2)
    assert [lr_scale(settings, step, 5) for step in range(1, 6)] == pytest.approx([0.5, 1, 1, 0.75, 0.25])


@given(st.lists(st.integers(1, 50), min_size=1, max_size=30), st.integers(1, 60), st.integers(1, 4))
def test_packing_keeps_every_sequence_and_the_limit(lengths, limit, ranks):
    bins = split(lengths, limit, ranks)
    assert sorted(number for members in bins for number in members) == list(range(len(lengths)))
    assert len(bins) % ranks == 0
    assert all(len(members) == 1 or sum(lengths[number] for number in members) <= limit for members in bins)


def test_releasing_the_gradients_frees_them_and_changes_no_update(world):
    data, results = samples(), []
    for release in (False, True):
        model = random_model(world)
        trainer = Trainer(model, MicroBatchRunner(world, 64), Optimizer(lr=1e-2))
        for _ in range(2):
            if release:
                trainer.release_gradients()
                assert trainer.gradient_bytes == 0
            trainer.step(data, likelihood())
            assert trainer.gradient_bytes >= 4 * sum(parameter.numel() for parameter in model.parameters())
        results.append(weights_of(model))
    for name, expected in results[0].items():
        assert_near(results[1][name], expected, 0.05 if world.device.type == "cuda" else 0)


@pytest.mark.parametrize("offload", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("limit", [0.0, 0.5, 1e9])
def test_adam_sees_the_clipped_gradient(world, limit, offload):
    settings = Optimizer(clip_grad=limit, betas=(0.9, 0.99), offload=offload)
    trainer = Trainer(random_model(world), MicroBatchRunner(world, 64), settings)
    norm = trainer.step(samples(), likelihood())["grad_norm"]
    first_moments = list(trainer.optimizer_tensors())[1::3]
    seen = torch.cat([moment.flatten().cpu() for moment in first_moments]).norm().item() / (1 - 0.9)
    assert norm > 1
    assert seen == pytest.approx(0.5 if limit == 0.5 else norm, rel=1e-3)


def test_megatrons_own_skip_threshold_counts_as_a_skip(world):
    model = random_model(world)
    before = weights_of(model)
    megatron = megatron_settings({"grad_norm_skip_threshold": 1e-3})
    trainer = Trainer(model, MicroBatchRunner(world, 64), Optimizer(lr=1e-2), megatron)
    assert trainer.step(samples(), likelihood())["skipped"]
    assert (changed(model, before), trainer.updates) == (set(), 0)


@pytest.mark.parametrize(("lr", "value_lr"), [(1e-2, 1e-1), (1e-2, 1e-2), (0.0, 1e-2), (1e-2, 0.0)])
def test_a_loaded_optimizer_keeps_its_step_count_and_takes_the_new_rates(world, tmp_path, lr, value_lr):
    def trainer_with(lr, value_lr):
        settings = Optimizer(lr=lr, weight_decay=0)
        return Trainer(random_model(world, value_head=True), MicroBatchRunner(world, 64), settings, value_lr=value_lr)

    def objective(scores, _):
        return scores["values"].sum() - scores["logprobs"].sum(), {}

    # At rates of 0 the weights stay, so both steps see one gradient, and Adam's second update is its rate.
    data, saved, loaded = samples(), trainer_with(0.0, 0.0), trainer_with(lr, value_lr)
    saved.step(data, objective)
    saved.save(tmp_path)
    loaded.load(tmp_path)
    before = weights_of(loaded.model)
    loaded.step(data, objective, lr_scale=0.5)
    after = weights_of(loaded.model)
    for name, rate in [("output_layer.weight", lr), ("value_head", value_lr)]:
        assert (after[name] - before[name]).abs().median().item() == pytest.approx(0.5 * rate, rel=0.05), name
