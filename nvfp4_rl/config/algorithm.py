"""The `algorithm` section."""

from typing import Annotated, Literal, Self

from pydantic import Field

from nvfp4_rl.config.fields import Amount, Count, Fraction, Positive, Section
from nvfp4_rl.config.precision import BF16, Precision

LOSSES = ("auto", "ppo", "cispo")
TEACHER = "algorithm.teacher.path"
UNQUANTIZED = "unquantized"
_OF_THE_CLIPPED_LOSS = ("ratio", "clip_low", "dual_clip")

Unit = Annotated[float, Field(ge=0, le=1)]


class Importance(Section):
    mode: Literal["truncate", "mask", "none"] = "truncate"
    """Correct for stale or inexact samples. Weights outside `bounds` are clamped, or set to 0."""
    level: Literal["token", "sequence"] = "token"
    """One weight for each token, or their product over the sequence."""
    bounds: tuple[Unit, Annotated[float, Field(ge=1)]] = (0.5, 2.0)
    """The lowest and the highest weight."""


class Value(Section):
    lr: Amount = 1e-4
    """PPO: the value head's learning rate. The head starts at 0 and reads the policy's last hidden state."""
    weight: Amount = 0.5
    """PPO: the value loss's share in the loss."""
    clip: Amount = 0.5
    """PPO: how far a value may move within one step's updates."""
    gamma: Unit = 1.0
    """PPO: the discount per token."""
    gae_lambda: Unit = 1.0
    """PPO: 1 uses the final reward alone, 0 the next value alone. At 0.95 a reward fades within 100 tokens."""


class Teacher(Section):
    path: str | None = None
    """A model to [distil](distillation.md), named as in `model.path`. `unquantized` is the starting model in BF16."""
    revision: str | None = None
    """Its branch, tag or commit on the hub."""
    weight: Amount = 1.0
    """The weight of the policy's KL divergence from it, beside the reward's loss."""
    precision: Precision = BF16
    """A preset's name, a file, or keys as in `precision`. The default is BF16."""


class Algorithm(Section):
    name: Literal["grpo", "ppo"] = "grpo"
    """GRPO compares the samples of one prompt. PPO compares each token's outcome with a value head."""
    loss: str = "auto"
    """`ppo`, `cispo` or `file.py:f`. `auto` [picks a built-in one](algorithms.md#several-updates-in-a-step)."""
    advantage: str | None = None
    """GRPO: [your own function](algorithms.md) from a group's rewards to its advantages, as `file.py:f`."""
    baseline: Literal["mean", "leave_one_out"] = "mean"
    """GRPO: compare a reward with the whole group, or with the rest of it."""
    normalize: bool = True
    """Divide advantages by the standard deviation of their group's rewards, or in PPO by the step's."""
    ratio: Literal["token", "sequence"] = "token"
    """`sequence` is GSPO's ratio, the geometric mean over a response. It wants far narrower clipping."""
    clip_low: Fraction = 0.2
    """The ratio is clipped below at 1 minus this."""
    clip_high: Amount = 0.28
    """The ratio is clipped above at 1 plus this."""
    dual_clip: Annotated[float, Field(gt=1)] | None = 10.0
    """The largest ratio that counts when the advantage is negative."""
    average: Literal["token", "prompt", "sequence", "fixed"] = "token"
    """Equal weight for every token, prompt or response. `fixed` divides each response's sum by `max_tokens`."""
    mini_batches: Positive = 1
    """Updates in each pass over a step's samples."""
    epochs: Positive = 1
    """Passes over a step's samples."""
    kl: Amount = 0.0
    """The weight of the KL divergence from the policy as it was before RL."""
    entropy: Amount = 0.0
    """The weight of the entropy bonus."""
    drop_uniform_groups: bool = False
    """Replace prompts whose samples all got the same reward."""
    max_refills: Count = 10
    """A step replaces up to `max_refills` x `rollout.prompts` prompts. After that it keeps uniform groups."""
    retire_after: Count = 0
    """Above 0, stop drawing a problem once all its samples were right this many times in a row."""
    overlong_tokens: Count = 0
    """A penalty grows over this many last tokens of `rollout.max_tokens`."""
    overlong_penalty: Amount = 1.0
    """The penalty at `rollout.max_tokens`."""
    importance: Importance = Importance()
    value: Value = Value()
    teacher: Teacher = Teacher()

    @property
    def has_several_updates(self) -> bool:
        return self.mini_batches * self.epochs > 1

    def meets_rounding_noise(self, precision: Precision) -> bool:
        """Whether a ratio compares two versions of the weights, between which quantized activations flip at random."""
        return self.has_several_updates and precision.quantizes_activations

    def settled(self, precision: Precision) -> Self:
        """Replace `loss: auto`. Whoever has changed a key of the clipped loss gets that loss."""
        if self.loss != "auto":
            return self
        asks_for_ppo = any(getattr(self, key) != Algorithm.model_fields[key].default for key in _OF_THE_CLIPPED_LOSS)
        return self.model_copy(
            update={"loss": "cispo" if self.meets_rounding_noise(precision) and not asks_for_ppo else "ppo"}
        )
