"""From the examples of a user's own loop to the trainer's samples."""

from collections.abc import Sequence

import numpy as np
import torch

from nvfp4_rl.errors import UserError
from nvfp4_rl.rollout.responses import Example
from nvfp4_rl.train.samples import Sample

# For the gap. No keyword can have these names.
SAMPLED = ".sampled"
FRESH = ".fresh"


def samples_of(examples: Sequence[Example], step: int, with_columns: bool = True) -> list[Sample]:
    """Return one for each context. They have the column `old` only if all examples have."""
    contexts = [context for each in examples for context in each.contexts]
    for part, key in {"kept": "rollout.top_p or top_k", "routes": "rollout.replay_routing"}.items():
        if len({getattr(context, part) is None for context in contexts}) > 1:
            raise UserError(f"only some of the examples were sampled under {key}. Give them a call of their own.")
    names = _shared_columns(examples) if with_columns else []
    samples = []
    for example in examples:
        sizes = [len(context.loss_positions) for context in example.contexts]
        columns = {name: example.columns[name] for name in names}
        columns[SAMPLED] = example.columns.get("old", np.zeros(sum(sizes), np.float32))
        columns[FRESH] = np.full(sum(sizes), example.step == step)
        parts = {name: torch.from_numpy(column).split(sizes) for name, column in columns.items()}
        for place, each in enumerate(example.contexts):
            own = {name: part[place] for name, part in parts.items()}
            samples.append(Sample(each.tokens.astype("int64"), each.loss_positions, own, each.routes, each.kept))
    return samples


def _shared_columns(examples: Sequence[Example]) -> list[str]:
    names = list(dict.fromkeys(name for each in examples for name in each.columns))
    for place, example in enumerate(examples):
        if lacking := [name for name in names if name not in example.columns and name != "old"]:
            raise UserError(f"example {place} lacks the column '{lacking[0]}', which others in the batch have.")
    return [name for name in names if all(name in each.columns for each in examples)]
