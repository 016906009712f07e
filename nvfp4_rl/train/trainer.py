"""One optimizer step, on Megatron's DDP and distributed optimizer."""

import logging
import math
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core import optimizer as optimizers
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, ParamKey, get_megatron_optimizer, get_standard_config_overrides
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32

from nvfp4_rl.checkpoint.megatron import sharded_parameters
from nvfp4_rl.config.recipe import Optimizer
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.projection import trained_parameters
from nvfp4_rl.patches import adam_state, offloading_twice
from nvfp4_rl.train.guards import GradientGuard
from nvfp4_rl.train.megatron_internals import (
    gradient_buffers,
    load_keeping_hyperparameters,
    parts_of,
    reduced_span,
    without_stubs,
)
from nvfp4_rl.train.megatron_settings import MegatronSettings
from nvfp4_rl.train.micro_batches import MicroBatchRunner, Objective
from nvfp4_rl.train.samples import AnySamples

logger = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self,
        model: LanguageModel,
        runner: MicroBatchRunner,
        settings: Optimizer,
        megatron: MegatronSettings = MegatronSettings(),  # noqa: B008
        value_lr: float = 0.0,
    ) -> None:
        """The model's weights must be loaded, and those to freeze must have `requires_grad` off."""
        self.model = model
        self.runner = runner
        self.world = runner.world
        self.settings = settings
        ddp_config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True, **megatron.ddp
        )
        self.ddp = DistributedDataParallel(model.config, ddp_config, model)
        self._loss: float | None = None  # summed over the calls that the gradient is from, if there are any
        self._is_reduced = False
        self.optimizer = _build_optimizer(self.ddp, settings, megatron, value_lr)
        self.guard = GradientGuard(settings)
        self.updates = 0  # that have changed the weights
        self._prepare_adams()
        model.refresh()

    @property
    def optimizer_name(self) -> str:
        classes = {type(part.optimizer) for part in parts_of(self.optimizer)}
        return ", ".join(f"{kind.__name__} from {kind.__module__.partition('.')[0]}" for kind in classes)

    def step(self, samples: AnySamples, objective: Objective, lr_scale: float = 1.0) -> dict[str, Any]:
        """Take one update on these samples alone."""
        return self.forward_backward(samples, objective, is_last=True) | self.optim_step(lr_scale)

    def forward_backward(self, samples: AnySamples, objective: Objective, is_last: bool = False) -> dict[str, float]:
        """Add to the gradient of the next update, and return the objective's statistics.

        Ranks sum their gradients once for each update. Knowing which call `is_last` lets that overlap its backward.
        """
        assert not self._is_reduced, "a call with is_last=True must be followed by optim_step"
        if self._loss is None:
            self.restore_gradients()
            self.ddp.zero_grad_buffer()
            self.optimizer.zero_grad()
        config = self.model.config
        config.no_sync_func = self.ddp.no_sync if is_last else None
        config.finalize_model_grads_func = _reduce if is_last else None
        with nullcontext() if is_last else self.ddp.no_sync():
            statistics = self.runner.backward(self.ddp, samples, objective)
        self._loss = (self._loss or 0.0) + statistics["loss"]
        self._is_reduced = is_last
        return statistics

    @property
    def has_gradient(self) -> bool:
        return self._loss is not None

    def drop_gradient(self) -> None:
        """Let the next `forward_backward` begin a new one."""
        self._loss = None
        self._is_reduced = False

    def optim_step(self, lr_scale: float = 1.0) -> dict[str, Any]:
        """Update the weights by the gradient so far, unless the guard objects, and quantize them once."""
        assert self._loss is not None, "there is no gradient"
        if not self._is_reduced:
            if self.ddp.ddp_config.overlap_grad_reduce:  # or else the next line starts it too
                self.ddp.start_grad_sync()
            _reduce([self.ddp], pg_collection=self.world.pg_collection)
        loss = self._loss
        self.drop_gradient()
        self.optimizer.prepare_grads()
        grad_norm = float(self.optimizer.get_grad_norm())
        verdict = self.guard.judge(loss, grad_norm, self.gradient_norms)
        skipped = verdict.skipped
        if not skipped and grad_norm > self.optimizer.config.grad_norm_skip_threshold:
            logger.warning(f"Skipping an update: its norm, {grad_norm:.3g}, is over megatron.grad_norm_skip_threshold.")
            skipped = True
        if not skipped:
            self._set_hyperparameters(lr_scale)
            self._clip(grad_norm)
            self.updates += 1  # first, so that weights which a failure leaves half updated are never saved
            self.optimizer.step_with_ready_grads()  # `step` would prepare the gradients and take their norm again
            self.model.refresh()
        return {"grad_norm": grad_norm, "skipped": skipped, "spike": verdict.spike}

    @property
    def gradient_bytes(self) -> int:
        return sum(buffer.untyped_storage().nbytes() for buffer in gradient_buffers(self.ddp))

    def release_gradients(self) -> None:
        """Give their memory back until the next `forward_backward`."""
        self.ddp.offload_grad_buffers()

    def restore_gradients(self) -> None:
        self.ddp.restore_grad_buffers(synchronize=False)

    def optimizer_tensors(self) -> Iterator[torch.Tensor]:
        """Yield this rank's share of the weights that Adam updates, and their moments."""
        for adam in (part.optimizer for part in parts_of(self.optimizer)):
            for group in adam.param_groups:
                for parameter in group["params"]:
                    yield from (parameter, adam.state[parameter]["exp_avg"], adam.state[parameter]["exp_avg_sq"])

    def gradient_shards(self) -> Iterator[tuple[Weight, Any, slice]]:
        """Yield the part of each flattened `main_grad` that is reduced on this rank. No two ranks overlap."""
        for weight, module in self.model.named_weights():
            for parameter in trained_parameters(module):
                span = reduced_span(self.optimizer, parameter)
                is_copy = getattr(parameter, "shared", False)  # a tied head, of the first stage's embedding
                if span is not None and not is_copy:
                    yield weight, parameter, span

    def gradient_norms(self) -> dict[str, float]:
        """Return each parameter's. Every rank must call this."""
        weights = [choice.weight for choice in self.model.blueprint.plan.choices.values()]
        squares = torch.zeros(len(weights), device=self.world.device)
        for weight, parameter, span in self.gradient_shards():
            squares[weights.index(weight)] += parameter.main_grad.flatten()[span].norm().square()
        torch.distributed.all_reduce(squares)
        return dict(zip((weight.label for weight in weights), squares.sqrt().tolist(), strict=True))

    def seed_rounding(self, seed: int, step: int) -> None:
        """Seed torch's generator, which only stochastic rounding uses. Doing so in each step leaves nothing to save."""
        torch.manual_seed(hash((seed, step, self.world.rank)))

    def save(self, folder: Path) -> None:
        """Save all that training needs beside the policy's weights."""
        dist_checkpointing.save(self._sharded_state(loading=False), str(folder))

    def load(self, folder: Path, with_optimizer: bool = True) -> None:
        """Load what `save` wrote. The policy's weights must be loaded already."""
        template = self._sharded_state(loading=True, with_optimizer=with_optimizer)
        state = dist_checkpointing.load(template, str(folder))
        if "value_head" in template:
            self.model.value_head.data.copy_(state["value_head"])
        if with_optimizer:
            load_keeping_hyperparameters(self.optimizer, state["optimizer"])
            self._prepare_adams()
        else:
            self.optimizer.reload_model_params()
        self.model.refresh()

    def _clip(self, grad_norm: float) -> None:
        if not self.settings.clip_grad:
            return
        for part in parts_of(self.optimizer):
            if not part.get_parameters():  # this rank's share of the buffer is all padding
                continue
            clip_grad_by_total_norm_fp32(
                part.get_parameters(),
                max_norm=self.settings.clip_grad,
                total_norm=grad_norm,
                use_decoupled_grad=part.config.use_precision_aware_optimizer_no_fp8_or_ds_fp8,
            )

    def _set_hyperparameters(self, lr_scale: float) -> None:
        """Set the rates of this update, in place of Megatron's scheduler."""
        settings = self.settings
        for group in self.optimizer.param_groups:
            lr = lr_scale * group["max_lr"]
            decay = settings.weight_decay * group["wd_mult"]
            group.update(lr=lr, weight_decay=decay, betas=settings.betas, eps=settings.eps)

    def _sharded_state(self, loading: bool, with_optimizer: bool = True) -> dict[str, Any]:
        parameters = sharded_parameters(self.model)
        state = {name: shard for name, shard in parameters.items() if name == "value_head"}
        if with_optimizer:  # asking for a template can fill the moments with anything
            metadata = {"distrib_optim_sharding_type": "dp_reshardable", "dp_cp_group": self.model.pg_collection.dp_cp}
            optimizer = without_stubs(self.optimizer)
            state["optimizer"] = optimizer.sharded_state_dict(parameters, is_loading=loading, metadata=metadata)
        return state

    def _prepare_adams(self) -> None:
        for adam in (part.optimizer for part in parts_of(self.optimizer)):
            adam_state.apply(adam)
            if isinstance(adam, torch.optim.Adam):  # Megatron's choice without Transformer Engine or apex
                for group in adam.param_groups:
                    group["fused"] = True


def _reduce(chunks: list[Any], _tokens: Any = None, **options: Any) -> None:
    """Sum the ranks' gradients. With the schedule's count of tokens, Megatron would also divide by that."""
    finalize_model_grads(chunks, None, **options)


def lr_scale(settings: Optimizer, step: int, steps: int) -> float:
    """Return the share of the peak rate for `step`, which counts from 1."""
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    if settings.schedule == "constant":
        return 1.0
    progress = (step - 1 - settings.warmup_steps) / max(steps - settings.warmup_steps, 1)
    return (1 + math.cos(math.pi * progress)) / 2


def _build_optimizer(ddp: Any, settings: Optimizer, megatron: MegatronSettings, value_lr: float) -> Any:
    model = ddp.module
    offload = {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 1.0, "use_precision_aware_optimizer": True}
    config = OptimizerConfig(
        lr=settings.lr,
        clip_grad=settings.clip_grad,
        bf16=model.config.bf16,
        params_dtype=model.config.params_dtype,
        use_distributed_optimizer=True,
        **(offload if settings.offload else {}) | megatron.optimizer,
    )
    plan = model.blueprint.plan
    for weight, module in model.named_weights():
        quantized = plan.choices[weight.name].format != "bf16"
        is_spared = not weight.is_matrix or (quantized and not plan.precision.weight_decay)
        for parameter in trained_parameters(module):
            parameter.no_weight_decay = is_spared  # type: ignore[attr-defined]
    overrides = get_standard_config_overrides(config) | {
        ParamKey(attr="no_weight_decay"): {"wd_mult": 0.0},
        ParamKey(name="*value_head"): {"max_lr": value_lr, "wd_mult": 0.0},
    }
    with offloading_twice.applied(optimizers):
        return get_megatron_optimizer(config, [ddp], overrides, use_gloo_process_groups=False)
