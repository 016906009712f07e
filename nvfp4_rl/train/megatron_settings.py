"""The recipe's `megatron` section, sorted by the config class that takes each key."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, get_type_hints

from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig
from pydantic import ConfigDict, TypeAdapter, ValidationError

from nvfp4_rl.errors import SettingError, did_you_mean

# Our layers read nothing else from a TransformerConfig, so any other field would be ignored.
_TRANSFORMER_FIELDS = (
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "batch_p2p_comm",
    "batch_p2p_sync",
)
# Fields that serve other optimizers, FP16 loss scaling, FSDP or quantized parameters.
_INERT = re.compile(r".*(sgd_|muon|lion_|soap_|layer_wise|loss_scale|hysteresis|fsdp|sharding_strategy|fp8_|fp4_).*")
_SET_BY = {
    "lr": "optimizer.lr",
    **dict.fromkeys(["min_lr", "decoupled_lr", "decoupled_min_lr"], "optimizer.lr and optimizer.schedule"),
    "adam_beta1": "optimizer.betas",
    "adam_beta2": "optimizer.betas",
    "adam_eps": "optimizer.eps",
    "weight_decay": "optimizer.weight_decay",
    "clip_grad": "optimizer.clip_grad",
    "optimizer_cpu_offload": "optimizer.offload",
    "recompute_granularity": "trainer.recompute",
    "expert_model_parallel_size": "parallel.expert",
    "pipeline_model_parallel_size": "parallel.pipeline",
    "context_parallel_size": "parallel.context",
    "cpu_offloading": "trainer.offload_activations",
    "fp8": "precision.experts",
    "fp4": "precision.experts",
}
_FIXED = {
    **dict.fromkeys(["optimizer", "bf16", "fp16", "params_dtype"], "the trainer is AdamW on BF16 weights."),
    **dict.fromkeys(["use_distributed_optimizer", "use_megatron_fsdp"], "the optimizer is always distributed."),
    **dict.fromkeys(["grad_reduce_in_fp32", "average_in_collective"], "gradients are always summed in FP32."),
    "overlap_param_gather": "the weights must be whole when they are quantized, right after the update.",
    "tensor_model_parallel_size": "tensor parallelism changes sums and per-token scales, so it is refused.",
}


@dataclass(frozen=True)
class MegatronSettings:
    transformer: dict[str, Any] = field(default_factory=dict)
    ddp: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)


def megatron_settings(section: Mapping[str, Any]) -> MegatronSettings:
    settings = MegatronSettings()
    owners: list[tuple[Any, list[str], dict[str, Any]]] = [
        (TransformerConfig, list(_TRANSFORMER_FIELDS), settings.transformer),
        (DistributedDataParallelConfig, _names(DistributedDataParallelConfig), settings.ddp),
        (OptimizerConfig, _names(OptimizerConfig), settings.optimizer),
    ]
    known = [name for _, names, _ in owners for name in names]
    for name, value in section.items():
        key = ("megatron", name)
        if name in _SET_BY or name in _FIXED:
            raise SettingError(key, f"cannot be set: {_FIXED[name]}" if name in _FIXED else f"use {_SET_BY[name]}.")
        if name in known and _INERT.fullmatch(name):
            raise SettingError(key, "has no effect on AdamW with BF16 weights.")
        if name not in known:
            inert = name in _names(TransformerConfig)
            raise SettingError(
                key, "has no effect on our layers." if inert else f"unknown key.{did_you_mean(name, known)}"
            )
        for config_class, names, values in owners:
            if name in names:
                try:
                    values[name] = _adapter(config_class, name).validate_python(value)
                except ValidationError as error:
                    raise SettingError(key, f"{error.errors()[0]['msg']}, not {value!r}.") from None
    return settings


def _names(config_class: Any) -> list[str]:
    return [item.name for item in fields(config_class)]


def _adapter(config_class: Any, name: str) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(config_class)[name], config=ConfigDict(arbitrary_types_allowed=True))
