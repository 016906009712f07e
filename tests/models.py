"""Small models for the tests."""

import copy
import inspect
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from nvfp4_rl.config.precision import Precision
from nvfp4_rl.config.recipe import Lora
from nvfp4_rl.engine.limits import Limits
from nvfp4_rl.engine.sampler import Sampler
from nvfp4_rl.families.adapters import adapters_of
from nvfp4_rl.families.registry import describe
from nvfp4_rl.model.blueprint import Blueprint
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.precision.plan import resolve
from nvfp4_rl.rollout.weight_updates import update_sampler

QWEN3 = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "norm_topk_prob": True,
    "vocab_size": 67,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
}
GRANITE = {
    "model_type": "granitemoe",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "intermediate_size": 128,
    "vocab_size": 67,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "tie_word_embeddings": True,
    "attention_multiplier": 0.05,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
}
QWEN2 = {key: value for key, value in QWEN3.items() if key != "head_dim"} | {
    "model_type": "qwen2_moe",
    "shared_expert_intermediate_size": 256,
    "norm_topk_prob": False,
}
MIXTRAL = {
    "model_type": "mixtral",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "intermediate_size": 256,
    "vocab_size": 67,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
}
DENSE = {
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 128,
    "vocab_size": 67,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
}
QWEN2_DENSE = DENSE | {"model_type": "qwen2", "tie_word_embeddings": True}
# As in SmolLM2, three query heads share a key, and the width is no multiple of 128.
LLAMA = DENSE | {"model_type": "llama", "hidden_size": 192, "num_attention_heads": 6}
GLM = DENSE | {
    "model_type": "glm4_moe",
    "num_hidden_layers": 3,
    "attention_bias": True,
    "use_qk_norm": True,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 128,
    "routed_scaling_factor": 2.5,
}
DEEPSEEK = {key: value for key, value in GLM.items() if key not in ("attention_bias", "use_qk_norm", "head_dim")} | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "q_lora_rank": 48,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "rms_norm_eps": 0.01,  # which the latents' norms must not take
}
MOONLIGHT = DEEPSEEK | {"q_lora_rank": None, "n_shared_experts": 2, "n_group": 1, "topk_group": 1}
QWEN3_5 = DENSE | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_WITH_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 64,
}
QWEN3_NEXT = QWEN3_5 | _WITH_EXPERTS | {"model_type": "qwen3_next"}
QWEN3_5_MOE = {key: value for key, value in QWEN3_NEXT.items() if key != "intermediate_size"} | {
    "model_type": "qwen3_5_moe_text"
}
GPT_OSS = DENSE | {
    "model_type": "gpt_oss",
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 20,
    "swiglu_limit": 1.5,  # which small random weights reach
}
MIXED = Precision(overrides=[{"match": "*.1.*.down_proj", "format": "fp8"}, {"layers": 1, "format": "bf16"}])

FP8_MIXERS = Precision(attention="fp8", cache="fp8")


def multimodal(text):
    """Return the config in the form that Qwen publishes, with a tiny vision encoder."""
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "num_position_embeddings": 16}
    return {
        "model_type": text["model_type"].removesuffix("_text"),
        "text_config": dict(text),
        "vision_config": vision | {"out_hidden_size": text["hidden_size"]},
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
    }


def blueprint_for(world, config=QWEN3, precision=MIXED, lora=None, **options):
    spec = describe(config)
    return Blueprint(
        spec, resolve(precision, spec), world.device, adapters=adapters_of(spec, lora or Lora()), **options
    )


def random_model(world, config=QWEN3, precision=MIXED, seed=0, **options):
    model = LanguageModel(blueprint_for(world, config, precision, **options), world.pg_collection)
    model.initialize(seed)
    for weight, module in model.named_weights():
        if weight.role != "weight":
            whole = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed)) * 0.1
            module.weight.data += (whole[list(model.local_experts())] if weight.is_routed else whole).to(world.device)
    model.refresh()
    return model


def adapted_model(world, config=QWEN3, precision=MIXED, share_factors=True, **options):
    """With an update that is not 0, and the same under any layout."""
    lora = Lora(rank=8, alpha=16, share_factors=share_factors)
    model = LanguageModel(blueprint_for(world, config, precision, lora, **options), world.pg_collection)
    model.initialize(0)
    model.initialize_adapters(0)
    model.requires_grad_(False)
    experts = model.local_experts()
    for _, adapter in model.named_adapters():
        whole = torch.randn(adapter.factors.b, generator=torch.Generator().manual_seed(0)) * 0.1
        adapter.lora_b.copy_(whole if len(whole) == 1 else whole[experts.start : experts.stop])
        adapter.requires_grad_()
    model.refresh()
    return model


def reference_model(config):
    kind = transformers.AutoModelForImageTextToText if "text_config" in config else transformers.AutoModelForCausalLM
    model = kind.from_config(transformers.AutoConfig.for_model(**copy.deepcopy(config)))
    is_centred_on_0 = config["model_type"].startswith(("qwen3_5", "qwen3_next"))
    for name, parameter in model.named_parameters():
        mean = -2 if name.endswith("A_log") else ("linear_attn.norm" if is_centred_on_0 else "norm") in name
        parameter.data.normal_(mean=mean, std=0.1).copy_(parameter.bfloat16())
    for name, buffer in model.named_buffers():
        if "e_score_correction_bias" in name:
            buffer.normal_(std=0.3)
    # transformers 5.17 ignores gpt-oss's limit, and gives CPU tensors to flash-linear-attention if there is a GPU.
    if "swiglu_limit" in config:
        for layer in model.model.layers:
            layer.mlp.experts.limit = config["swiglu_limit"]
    if is_centred_on_0:
        source = inspect.getmodule(model)
        source.torch_chunk_gated_delta_rule = inspect.unwrap(source.torch_chunk_gated_delta_rule)
    return model.eval()


def save_with_a_head(config, folder):
    """Save a BF16 model with a head for multi-token prediction. Return a model whose last layer is the head's."""
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    longer = reference_model(config | {"num_hidden_layers": layers + 1})
    longer.save_pretrained(folder)
    stored = load_file(folder / "model.safetensors")
    own = {f"{name}.weight": torch.randn(hidden) * 0.3 + 1 for name in ("enorm", "hnorm", "shared_head.norm")}
    own["eh_proj.weight"] = torch.randn(hidden, 2 * hidden) * 0.1
    own["embed_tokens.weight"] = stored["model.embed_tokens.weight"]
    own["shared_head.head.weight"] = stored["lm_head.weight"]
    stored |= {f"model.layers.{layers}.{name}": tensor for name, tensor in own.items()}
    stored = {name: each if "correction_bias" in name else each.bfloat16() for name, each in stored.items()}
    save_file(stored, folder / "model.safetensors")
    transformers.AutoConfig.for_model(**config).save_pretrained(folder)
    return longer


def save_with_qwens_head(config, folder):
    """Save a BF16 model as Qwen publishes it. Return a model whose last layer is that of the head under `mtp`."""
    text = config.get("text_config", config)
    layers, hidden = text["num_hidden_layers"], text["hidden_size"]
    text = text | {"num_hidden_layers": layers + 1, "layer_types": [*text["layer_types"], "full_attention"]}
    longer = reference_model(config | {"text_config": text} if "text_config" in config else text)
    for name, parameter in longer.named_parameters():
        parameter.data += 2**-12 * name.endswith("A_log")  # which BF16 would lose
    longer.save_pretrained(folder, save_original_format=config["model_type"] == "qwen3_next")
    stored = load_file(folder / "model.safetensors")
    stored = {re.sub(rf"^model\..*layers\.{layers}\.", "mtp.layers.0.", name): each for name, each in stored.items()}
    stored |= {
        f"mtp.{name}.weight": torch.randn(hidden) * 0.3
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    }
    stored["mtp.fc.weight"] = torch.randn(hidden, 2 * hidden) * 0.1
    stored = {name: each if name.endswith("A_log") else each.bfloat16() for name, each in stored.items()}
    save_file(stored, folder / "model.safetensors")
    transformers.AutoConfig.for_model(**copy.deepcopy(config)).save_pretrained(folder)
    return longer


def at_qwen3s_widths(world, positions=9216, **precision):
    """Three layers of Qwen3-30B-A3B."""
    widths = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    rest = {
        "num_hidden_layers": 3,
        "vocab_size": 151936,
        "max_position_embeddings": positions,
        "initializer_range": 0.02,
    }
    last_in_bf16 = Precision(overrides=[{"layers": "last 15%", "format": "bf16"}], **precision)
    model = random_model(world, QWEN3 | widths | experts | rest, last_in_bf16)
    model.embedding.word_embeddings.weight.data.normal_()  # so that tokens choose different experts
    return model


def sampler_for(
    world,
    model,
    max_batch=16,
    max_length=256,
    cache_tokens=4096,
    step_tokens=8192,
    blueprint=None,
    ep_size=1,
    cache_sequences=None,
    **options,
):
    limits = Limits(max_batch, max_length, cache_tokens, step_tokens, cache_sequences=cache_sequences)
    sampler = Sampler(blueprint or model.blueprint, world.sampler_groups(ep_size), limits, **options)
    update_sampler(sampler, model, version=0)
    return sampler


def random_tokens(length, vocabulary=67):
    return torch.randint(0, vocabulary, (length,)).tolist()
