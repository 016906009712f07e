"""Megatron's GPT model, built from our layer spec."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from torch import Tensor

from nvfp4_rl.backends.differentiable import Prediction, linear, token_logprobs
from nvfp4_rl.backends.operands import RaggedSets
from nvfp4_rl.families.weight import EMBEDDING, Weight
from nvfp4_rl.model.adapter import Adapter
from nvfp4_rl.model.attention import SelfAttention
from nvfp4_rl.model.batch import Batch
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.layer import DecoderLayer
from nvfp4_rl.model.projection import Packed, QuantizedProjection, Requantized, TrainableProjection
from nvfp4_rl.model.vectors import RMSNorm


class LanguageModel(GPTModel):
    """This rank's part of the model. Its weights are undefined until they are loaded or initialized."""

    def __init__(self, blueprint: Blueprint, pg_collection: Any, settings: Mapping[str, Any] | None = None) -> None:
        spec = blueprint.spec
        stage = pg_collection.pp.rank()
        config = _transformer_config(blueprint, pg_collection, settings or {})
        super().__init__(
            config=config,
            transformer_layer_spec=self._block_spec(blueprint, config, stage),
            vocab_size=spec.vocabulary,
            max_sequence_length=spec.max_positions,
            pre_process=stage == 0,
            post_process=stage == pg_collection.pp.size() - 1,
            share_embeddings_and_output_weights=spec.tied_embeddings,
            position_embedding_type="none",  # the attention rotates by itself
            pg_collection=pg_collection,
        )
        self.blueprint = blueprint
        self.input_profiles: Mapping[str, Tensor] = {}  # of the whole model, on the host
        if blueprint.value_head and self.post_process:
            self.value_head = torch.nn.Parameter(blueprint.empty(1, spec.hidden_size).zero_())

    @property
    def shares_prefixes(self) -> bool:
        """Whether a batch may lack a sequence's first rows, because another sequence has them."""
        return not self.blueprint.spec.is_recurrent

    def forward(self, batch: Batch) -> Tensor:
        """Return this stage's `[T, 1, H]` hidden states: on the last stage, those that predict the next token."""
        embedded = None
        if self.pre_process:
            embedded = self.embedding(batch.tokens[None], position_ids=None)
            if (scale := self.blueprint.spec.embedding_scale) != 1:
                embedded = embedded * scale
        return self.decoder(embedded, attention_mask=None, packed_seq_params=batch)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return FP32 logits, still to be divided by `logit_temperature`."""
        return self.blueprint.backend.matmul(hidden, self.shared_or_own_head(), torch.float32)

    def logit_temperature(self, temperature: Tensor) -> Tensor:
        return temperature * self.blueprint.spec.logit_divisor

    def logprobs(
        self, hidden: Tensor, tokens: Tensor, temperature: float, kept: RaggedSets | None = None
    ) -> tuple[Tensor, ...]:
        """Return the differentiable log-probabilities of `tokens` and the entropies, then those within any `kept`."""
        divisor = self.logit_temperature(torch.full(tokens.shape, temperature, device=tokens.device))
        return token_logprobs(self.blueprint.backend, hidden, self.shared_or_own_head(), tokens, divisor, kept)

    def prediction(self, hidden: Tensor, temperature: float) -> Prediction:
        return Prediction(hidden, self.shared_or_own_head(), temperature * self.blueprint.spec.logit_divisor)

    def values(self, hidden: Tensor) -> Tensor:
        return linear(self.blueprint.backend, hidden, self.value_head, torch.float32)[:, 0]

    def shared_or_own_head(self) -> Tensor:
        tied = self.share_embeddings_and_output_weights
        return self.shared_embedding_or_output_weight() if tied else self.output_layer.weight

    def named_weights(self) -> Iterator[tuple[Weight, Any]]:
        """Yield each weight that this rank has a part of, and the module whose `weight` that part is."""
        first_layer = self.decoder.layers[0].layer_number - 1
        for local_name, module in self._weighted_modules():
            name = re.sub(r"(?<=layers\.)\d+", lambda found: str(int(found[0]) + first_layer), local_name)
            tied = name == "output_layer" and self.share_embeddings_and_output_weights
            yield self.blueprint.plan.choices[EMBEDDING if tied else f"{name}.weight"].weight, module

    def named_adapters(self) -> Iterator[tuple[Weight, Adapter]]:
        for weight, module in self.named_weights():
            if isinstance(module, TrainableProjection) and module.adapter:
                yield weight, module.adapter

    def local_experts(self) -> range:
        group = self.pg_collection.ep
        share = self.blueprint.spec.ffn.experts // group.size()
        return range(group.rank() * share, (group.rank() + 1) * share)

    def refresh(self) -> None:
        """Merge the adapters, and quantize the weights that may have changed."""
        for module in self.modules():
            if isinstance(module, TrainableProjection) and module.may_be_stale:
                module.refresh()

    def release_quantized(self) -> None:
        """Free the quantized experts until the next forward. Not an adapter's, whose base would have to be fetched."""
        for module in self.modules():
            if isinstance(module, QuantizedProjection) and not module.adapter:
                module.release()

    def use_input_profiles(self, profiles: Mapping[str, Tensor]) -> None:
        """Quantize the weights anew, with the scale search that these profiles make possible."""
        self.input_profiles = profiles
        experts = self.local_experts()
        for weight, module in self.named_weights():
            if weight.name in profiles:
                own = slice(experts.start, experts.stop) if weight.is_routed else slice(None)
                module.input_profile = profiles[weight.name][own].to(self.blueprint.device)
                module.refresh()

    @contextmanager
    def unquantized(self, weights: Collection[Weight] | None = None) -> Iterator[None]:
        """Run these projections in BF16 for a while, without gradients. By default all, and keys and values too."""
        bypassed = [module for weight, module in self.named_weights() if weights is None or weight in weights]
        bypassed += [module for module in self.modules() if weights is None and isinstance(module, SelfAttention)]
        for module in bypassed:
            module.is_bypassed = True
        try:
            with torch.no_grad():
                yield
        finally:
            for module in bypassed:
                module.is_bypassed = False

    @contextmanager
    def as_it_began(self) -> Iterator[None]:
        """Take back what its adapters have learned for a while, in the same memory. That takes two refreshes."""
        self._set_back_adapters(True)
        yield
        self._set_back_adapters(False)

    def keep_only_packed(self) -> None:
        """Free what only a backward or a refresh reads of the quantized weights."""
        for module in self.modules():
            if isinstance(module, Requantized):
                module.keep_only_packed()

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        """Draw random weights. Each matrix has a stream of its own, so the layout does not change them."""
        numbers = {name: number for number, name in enumerate(self.blueprint.plan.choices)}
        generator = torch.Generator(self.blueprint.device)
        for weight, module in self.named_weights():
            if not weight.is_matrix:
                module.weight.fill_(weight.start_value(self.blueprint.spec.norm_offset))
                continue
            matrices = (
                zip(self.local_experts(), module.weight, strict=True) if weight.is_routed else [(0, module.weight)]
            )
            for expert, matrix in matrices:
                generator.manual_seed(
                    int(np.random.SeedSequence([seed, numbers[weight.name], expert]).generate_state(1)[0])
                )
                drawn = self.blueprint.empty(*matrix.shape)  # an adapter's base is on the host
                matrix.copy_(drawn.normal_(std=self.blueprint.spec.init_std, generator=generator))

    def initialize_adapters(self, seed: int) -> None:
        numbers = {name: number for number, name in enumerate(self.blueprint.plan.choices)}
        for weight, adapter in self.named_adapters():
            adapter.initialize([seed, numbers[weight.name]], self.local_experts())

    @staticmethod
    def _block_spec(blueprint: Blueprint, config: Any, stage: int) -> Any:
        layer = ModuleSpec(module=DecoderLayer, params={"blueprint": blueprint})
        return TransformerBlockSubmodules(
            layer_specs=[layer] * get_num_layers_to_build(config, pp_rank=stage),
            layer_norm=lambda **_: RMSNorm(blueprint, "decoder.final_layernorm"),
        )

    def _set_back_adapters(self, is_set_back: bool) -> None:
        for _, adapter in self.named_adapters():
            adapter.is_as_it_began = is_set_back
        if self.blueprint.adapters:
            self.refresh()

    def _weighted_modules(self) -> Iterator[tuple[str, Any]]:
        for name, module in self.named_modules():
            if getattr(module, "weight", None) is not None or isinstance(module, Packed):
                yield name, module


def _transformer_config(blueprint: Blueprint, pg_collection: Any, settings: Mapping[str, Any]) -> TransformerConfig:
    """Our layers take their dimensions from the blueprint. This is for Megatron's embedding, DDP and schedules."""
    spec = blueprint.spec
    return TransformerConfig(
        num_layers=len(spec.layers),
        hidden_size=spec.hidden_size,
        num_attention_heads=spec.mixers[0].heads,
        num_moe_experts=spec.moe.experts if spec.moe else None,
        moe_ffn_hidden_size=spec.moe.expert_size if spec.moe else None,
        moe_layer_freq=1 if spec.is_uniform else [int(layer.ffn == spec.moe) for layer in spec.layers],
        hetereogenous_dist_checkpoint=not spec.is_uniform,
        moe_token_dispatcher_type="alltoall",
        moe_router_dtype="fp32",
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=blueprint.dtype == torch.bfloat16,
        params_dtype=blueprint.dtype,
        pipeline_dtype=blueprint.dtype,
        perform_initialization=False,
        expert_model_parallel_size=pg_collection.ep.size(),
        pipeline_model_parallel_size=pg_collection.pp.size(),
        variable_seq_lengths=True,
        cuda_graph_modules=[],  # the default is deprecated
        calculate_per_token_loss=True,  # gradients are summed, and the loss brings its own normalization
        **settings,
    )
