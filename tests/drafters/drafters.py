"""Small block drafters, as the files that the `speculators` package would write."""

import json

import torch
from safetensors.torch import save_file

from nvfp4_rl.checkpoint.speculators import read_drafter
from nvfp4_rl.drafters.block import BlockDrafter
from nvfp4_rl.families.block_drafter import describe_drafter

LAYERS = {
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 67,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 20}
DFLASH = {
    "speculators_model_type": "dflash",
    "transformer_layer_config": LAYERS | WINDOWS,
    "aux_hidden_state_layer_ids": [2, 0],
    "mask_token_id": 5,
    "draft_vocab_size": 40,
    "block_size": 6,
}
DSPARK = DFLASH | {
    "speculators_model_type": "dspark",
    "transformer_layer_config": LAYERS,
    "draft_vocab_size": 67,
    "markov_rank": 16,
}
NARROW_DSPARK = DFLASH | {
    "speculators_model_type": "dspark",
    "sliding_window_non_causal": True,
    "sample_from_anchor": False,
    "markov_rank": 64,
}


def random_tensors(config):
    layers = config["transformer_layer_config"]
    hidden, mlp, size, vocabulary = map(layers.get, ("hidden_size", "intermediate_size", "head_dim", "vocab_size"))
    queries, keys = size * layers["num_attention_heads"], size * layers["num_key_value_heads"]
    drafted = config["draft_vocab_size"]
    attention = {"q_proj": (queries, hidden), "k_proj": (keys, hidden), "v_proj": (keys, hidden)}
    attention |= {"o_proj": (hidden, queries), "q_norm": (size,), "k_norm": (size,)}
    layer = {f"self_attn.{name}": shape for name, shape in attention.items()}
    layer |= {"mlp.gate_proj": (mlp, hidden), "mlp.up_proj": (mlp, hidden), "mlp.down_proj": (hidden, mlp)}
    layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes = {f"layers.{n}.{name}": shape for n in range(layers["num_hidden_layers"]) for name, shape in layer.items()}
    shapes |= {"fc": (hidden, len(config["aux_hidden_state_layer_ids"]) * hidden)}
    shapes |= {"hidden_norm": (hidden,), "norm": (hidden,)}
    if rank := config.get("markov_rank"):
        shapes |= {"markov_head.markov_w1": (vocabulary, rank), "markov_head.markov_w2": (drafted, rank)}
        shapes |= {"confidence_head.proj": (1, hidden + rank)}
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    if drafted < vocabulary:
        shapes["lm_head"] = (drafted, hidden)
        tokens = torch.randperm(vocabulary, generator=generator)[:drafted].sort().values
        tensors = {"d2t": tokens - torch.arange(drafted), "t2d": torch.isin(torch.arange(vocabulary), tokens)}
    for name, shape in shapes.items():
        drawn = torch.randn(shape, generator=generator)
        tensors[f"{name}.weight"] = (1 + 0.3 * drawn if len(shape) == 1 else drawn * shape[1] ** -0.5).bfloat16()
    return tensors


def write_folder(folder, config, tensors=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(random_tensors(config) if tensors is None else tensors, folder / "model.safetensors")
    return folder


def read_back(folder, config, model):
    """Return the spec and the weights."""
    spec = describe_drafter(config, model.blueprint.spec)
    return spec, read_drafter(write_folder(folder, config), spec).weights


def report_every_load():
    """For a job's own process: print the sum of the weights that its sampler's drafter gets."""
    load = BlockDrafter.load

    def reporting(drafter, weights):
        load(drafter, weights)
        print(f"drafter {drafter.values.double().sum().item()!r}", flush=True)

    BlockDrafter.load = reporting


def loaded(spec, weights):
    """Return a sampler's `drafter`."""

    def build(model):
        drafter = BlockDrafter(spec, model)
        drafter.load(weights)
        return drafter

    return build
