"""The recipe as one typed tree. The docstrings here are the reference in `docs/recipes.md`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, PrivateAttr

from nvfp4_rl.config.algorithm import UNQUANTIZED, Algorithm
from nvfp4_rl.config.data import Data
from nvfp4_rl.config.endpoint import Endpoint
from nvfp4_rl.config.fields import Amount, Count, Fraction, Positive, Section, Untyped, whole_number
from nvfp4_rl.config.launch import Launch
from nvfp4_rl.config.precision import BF16, Precision, Selector
from nvfp4_rl.config.secrets import masked
from nvfp4_rl.config.yaml_text import Location
from nvfp4_rl.errors import Key, UserError, dotted

MOST_KEPT = 512  # tokens in a set that training records, since a CUDA graph needs a fixed size


def _pattern_is_selector(value: Any) -> Any:
    return {"match": value} if isinstance(value, str) else value


def _auto_or_positive(value: Any) -> Any:
    if value == "auto":
        return "auto"
    if type(number := whole_number(value)) is not int or number < 1:
        raise ValueError(f"expected a positive whole number or 'auto', not {value!r}")
    return number


class Model(Section):
    path: str | None = None
    """A hub name, a Hugging Face folder, a Megatron checkpoint or a run. Without it, weights start at random."""
    revision: str | None = None
    """A branch, tag or commit of a hub model. The run records the commit, and resumes with that one."""
    config: Untyped = {}
    """Keys of a `config.json`, on top of the model's own, if any. The rest are transformers' defaults."""
    tokenizer: str | None = None
    """A hub name, a folder, or `bytes` for GPT-2's 256 byte tokens and an end token. The default is the model's own."""
    tokenizer_revision: str | None = None
    """As `revision`, for `tokenizer`."""
    freeze: list[Annotated[Selector, BeforeValidator(_pattern_is_selector)]] = []
    """Parameters that SFT and RL leave alone: name patterns, or selectors as in `precision.overrides`."""


class Lora(Section):
    rank: Count = 0
    """Above 0, SFT and RL train only updates of this rank, to the experts and attention's projections."""
    alpha: Annotated[float, Field(gt=0)] | None = None
    """The update is `alpha / rank` times the product of its factors. The default is `rank`."""
    share_factors: bool = True
    """Let a layer's experts [share one of the two factors](adapters.md#the-policy)."""


class Optimizer(Section):
    lr: Amount = 1e-6
    """AdamW's peak learning rate."""
    schedule: Literal["constant", "cosine"] = "constant"
    """The rate after the warm-up. The cosine reaches 0 at the end of the stage."""
    warmup_steps: Count = 0
    """Steps over which the rate rises from 0."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    """AdamW's decay rates."""
    eps: Annotated[float, Field(gt=0)] = 1e-8
    """AdamW's epsilon."""
    weight_decay: Amount = 0.1
    """For matrices only. See also `precision.weight_decay`."""
    clip_grad: Amount = 1.0
    """The largest gradient norm, or 0 for no limit."""
    spike_factor: Annotated[float, Field(gt=1)] = 10.0
    """A gradient norm this many times the recent median is logged as a spike, with the layers behind it."""
    skip_spikes: bool = False
    """Leave out the update of a spike."""
    offload: bool = False
    """Keep the FP32 weights and Adam's moments in host memory, and update them there. It needs a GPU."""


class Pretrain(Section):
    steps: Count = 0
    """Steps of next-token training before RL. The result is a Megatron checkpoint in `OUTPUT_DIR/pretrained`."""
    data: str | None = None
    """A text file, a folder of them, Megatron's indexed data (the `.idx` file), or `generated:NAME`."""
    sequence_length: Positive = 4096
    """Files are cut into sequences of this many tokens."""
    checkpoint_every: Count = 1000
    """Steps between the checkpoints that this stage resumes from."""
    batch_size: Positive = 64
    """Sequences per step, over all ranks."""
    balance_loss: Amount = 0.01
    """The weight of the routers' load-balancing loss."""
    optimizer: Optimizer = Optimizer(lr=1e-3, schedule="cosine")
    """Keys as in `optimizer`, but by default with `lr: 1e-3` and `schedule: cosine`."""
    precision: Precision = BF16
    """A preset's name, a file, or keys as in `precision`. The default is BF16."""


class Sft(Pretrain):
    steps: Count = 0
    """Steps of [supervised fine-tuning](sft.md), after pretraining and before RL. The result is in `finetuned`."""
    data: str | None = None
    """Chats, or prompts with completions: a hub name, a file, a folder, or `generated:NAME`."""
    sequence_length: Positive = 4096
    """Replies that would end after this many tokens are counted, reported and left out."""
    batch_size: Positive = 64
    """Chats per step, over all ranks."""
    balance_loss: Amount = 0.0
    """The weight of the routers' load-balancing loss."""
    optimizer: Optimizer = Optimizer(lr=1e-5, schedule="cosine")
    """Keys as in `optimizer`, but by default with `lr: 1e-5` and `schedule: cosine`."""
    revision: str | None = None
    """As in `data`."""
    subset: str | None = None
    """As in `data`."""
    split: str | None = None
    """As in `data`."""
    eval_data: str | None = None
    """Held-out chats. Without it, a part of `sft.data` is held out."""
    eval_revision: str | None = None
    """As in `data`."""
    eval_split: str | None = None
    """As in `data`."""
    holdout: Fraction = 0.05
    """The share of `sft.data` to hold out, up to `eval_chats`."""
    eval_chats: Positive = 256
    """The most chats that the held-out loss is measured on."""
    eval_every: Count = 100
    """Steps between measuring the held-out loss. It is also measured before the first step and after the last."""


class Speculation(Section):
    method: Literal["none", "lookup", "drafter", "mtp"] = "none"
    """Where [drafted tokens](drafts.md) come from. They save time, and with `exact` they change no token."""
    drafter: str | None = None
    """For the method `drafter`: a hub name or folder in the `speculators` format. Without it, one starts at random."""
    drafter_revision: str | None = None
    """Its branch, tag or commit on the hub."""
    max_drafts: Annotated[Positive, Field(le=15)] = 7
    """The most drafts for each sequence in a pass. The sampler takes fewer where it measures that to be faster."""
    updates: Positive = 4
    """How many optimizer steps [the drafter](drafter.md) takes on each of the trainer's micro-batches."""
    anchors: Positive = 256
    """At how many places in the responses a rank drafts, for each of the drafter's optimizer steps."""
    lr: Annotated[float, Field(gt=0)] | None = None
    """The drafter's rate. By default 1 / `hidden_size`, at most 1 / 256, and a tenth of that if `drafter` names one."""


class Rollout(Section):
    prompts: Positive = 32
    """Prompts per step, over all ranks."""
    samples: Positive = 8
    """Responses per prompt."""
    max_tokens: Positive = 8192
    """The longest response, in each turn."""
    max_episode_tokens: Positive | None = None
    """The longest conversation, with all its turns. The default has room for one prompt and response."""
    temperature: Annotated[float, Field(gt=0)] = 1.0
    """Applied in sampler and trainer alike."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Below 1, [draw and train](rl.md#top-p-and-top-k) on the fewest tokens that reach this sum, and at most 512."""
    top_k: Annotated[Positive, Field(le=MOST_KEPT)] | None = None
    """Draw and train on this many of the most likely tokens, at most 512. It applies before `top_p`."""
    stop_tokens: list[Count] = []
    """Token ids that end a response, in addition to the model's own end-of-sequence tokens."""
    stop_strings: list[Annotated[str, Field(min_length=1)]] = []
    """Texts that end a response. They stay a part of it."""
    stop_in_thoughts: bool = False
    """Let `stop_strings` end a response within a thought too, as for tools that are called there."""
    exact: bool = True
    """Make sampler and trainer agree bit for bit. Without it the fastest kernels run."""
    precision: Precision | None = None
    """Another precision for the sampler: a preset's name, a file, or keys as in `precision`. Needs `exact: false`."""
    replay_routing: bool = False
    """Make the trainer use the experts that the sampler chose. With `exact` its own choice is the same."""
    audit: bool = False
    """Measure the gap on every sample, in a pass of its own, rather than on the first mini-batch."""
    max_staleness: Count = 0
    """Steps that may pass between sampling a token and training on it. Above 0, no step waits for all episodes."""
    sampler_ranks: Count | None = None
    """With staleness, how many of the last ranks only sample. The default is half. With 0, all ranks take turns."""
    keep_cache: bool = False
    """With staleness and `exact`, let running sequences keep their cache when new weights arrive."""
    max_in_flight: Positive | None = None
    """With staleness, how many prompts may be started and not yet trained on. The default is twice `prompts`."""
    expert_parallel: Positive = 1
    """Neighbouring samplers that share each layer's experts and step together. With `exact` it changes no token."""
    max_batch: Positive = 256
    """Sequences that one sampler decodes at a time."""
    cache_tokens: Positive | None = None
    """The size of each sampler's KV cache. The default holds its share of a step at full length, or more."""
    cache_sequences: Positive | None = None
    """How many [recurrent states or windows](hybrids.md) a sampler keeps. By default twice its sequences."""
    speculation: Speculation = Speculation()
    release_memory: bool = False
    """Free the sampler's memory during training, and the gradients and quantized experts during sampling."""

    @property
    def prompts_in_flight(self) -> int:
        return (self.max_in_flight or 2 * self.prompts) if self.max_staleness else self.prompts


class Trainer(Section):
    spec: Literal["nvfp4_rl", "transformer_engine"] = "nvfp4_rl"
    """The RL trainer's layers: ours, or Transformer Engine's around our experts, which cannot be exact."""
    micro_batch_tokens: Positive = 8192
    """Tokens that each rank packs into one forward pass. A longer sequence gets a pass of its own."""
    recompute: bool = False
    """Keep only each layer's input, and run the layer again in the backward."""
    offload_activations: bool = False
    """With `recompute`, keep those inputs in the host's memory."""


class Eval(Section):
    every: Count = 0
    """Steps between evaluations. There is always one before RL, and one after it."""
    prompts: Positive | None = None
    """Use only this many problems of each held-out set."""
    samples: Positive = 1
    """Responses per problem, unless its set has `samples` of its own."""
    max_tokens: Positive | None = None
    """The longest response, in each turn. The default is `rollout.max_tokens`."""
    temperature: Amount | None = None
    """0 takes the most likely token. The default is 0 for one sample, and `rollout.temperature` for several."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Draw from the fewest tokens whose probabilities reach this sum, after `temperature` and `top_k`."""
    top_k: Positive | None = None
    """Draw from this many of the most likely tokens."""
    correct: str | None = None
    """The function or field that [decides what is right](evaluation.md#what-counts-as-right), if it is 1 or more."""
    save_responses: bool = False
    """Write every response, with its row, to `OUTPUT_DIR/responses`."""
    environment_kwargs: Untyped = {}
    """Replace those in `data.environment_kwargs`, for example to play against a fixed opponent."""


class Parallel(Section):
    expert: Annotated[int | Literal["auto"], PlainValidator(_auto_or_positive)] = 1
    """Ranks that share each layer's experts, and are data-parallel in all else. `auto` is the most in one node."""
    pipeline: Positive = 1
    """Stages that share the layers."""
    context: Positive = 1
    """Neighbouring ranks that share each micro-batch's tokens, for [long sequences](long_contexts.md)."""


class Checkpoint(Section):
    every: Count = 50
    """Steps between checkpoints. There is always one at the end."""
    keep: Positive = 2
    """How many of the newest checkpoints stay."""
    keep_best: str | None = None
    """A figure of `eval.jsonl`, such as `accuracy`. The checkpoint that is best by it stays too."""
    reset_optimizer: bool = False
    """Allow resuming under another layout, with a new optimizer state."""


class Logging(Section):
    tensorboard: bool = True
    """Also write the metrics to `OUTPUT_DIR/tensorboard`."""
    wandb_project: str | None = None
    """Also send them to this Weights & Biases project. It needs the `wandb` package."""
    quantization_kl_every: Count = 0
    """Steps between measuring the trainer's KL divergence from its unquantized weights. It takes two more forwards."""
    groups: Count = 2
    """How many of a step's groups to write whole to `OUTPUT_DIR/groups`. Those with unequal rewards come first."""
    groups_every: Positive = 10
    """Steps between writing those groups. They are always written in the first and the last step."""


class Recipe(Section):
    output_dir: str
    """Where metrics and checkpoints go. Running again resumes."""
    seed: Count = 1
    """Decides the initial weights, the order of the data and every sample."""
    steps: Count = 0
    """RL steps."""
    self_check: bool = False
    """Test the layout's gradients, gaps and weight updates, and fail if one is wrong. For small models."""
    model: Model
    lora: Lora = Lora()
    pretrain: Pretrain = Pretrain()
    sft: Sft = Sft()
    data: Data = Data()
    precision: Precision = Precision()
    """A preset's name, a file, or the keys below. A recipe without this section gets the preset `nvfp4_rl`."""
    algorithm: Algorithm = Algorithm()
    optimizer: Optimizer = Optimizer()
    rollout: Rollout = Rollout()
    endpoint: Endpoint = Endpoint()
    trainer: Trainer = Trainer()
    eval: Eval = Eval()
    parallel: Parallel = Parallel()
    megatron: Untyped = {}
    """Further fields of Megatron's optimizer, DDP and pipeline settings, checked against its classes."""
    checkpoint: Checkpoint = Checkpoint()
    logging: Logging = Logging()
    launch: Launch = Launch()

    _locations: dict[Key, Location] = PrivateAttr(default_factory=dict)
    _is_for_own_loop: bool = PrivateAttr(default=False)
    _trains: bool = PrivateAttr(default=True)

    @property
    def stages(self) -> dict[str, Pretrain]:
        """The supervised stages that it has before RL, in order and by their keys."""
        return {key: stage for key, stage in {"pretrain": self.pretrain, "sft": self.sft}.items() if stage.steps}

    @property
    def is_for_own_loop(self) -> bool:
        """Whether the user's program takes the steps, through `nvfp4_rl.Policy`."""
        return self._is_for_own_loop

    @property
    def takes_rl_steps(self) -> bool:
        """A command that only measures takes none, but still tells the rewards how many the run has."""
        return self._trains and self.steps > 0

    @property
    def only_has_stages(self) -> bool:
        """Whether it never samples, so that nothing in `rollout` matters."""
        return bool(self.stages) and not (self.steps or self.data.path or self.data.eval_path or self.is_for_own_loop)

    @property
    def longest_sequence(self) -> int:
        return self.rollout.max_episode_tokens or self.data.max_prompt_tokens + self.rollout.max_tokens

    @property
    def longest_eval_sequence(self) -> int:
        rollout = self.rollout
        growth = (self.eval.max_tokens or rollout.max_tokens) - rollout.max_tokens
        return self.longest_sequence + (max(growth, 0) if rollout.max_episode_tokens else growth)

    @property
    def longest_sampled_sequence(self) -> int:
        return max(self.longest_sequence, self.longest_eval_sequence)

    @property
    def sampler_ranks(self) -> int:
        """Ranks that only sample. With none, every rank does both in turn."""
        if not self.rollout.max_staleness:
            return 0
        return self.launch.world_size // 2 if self.rollout.sampler_ranks is None else self.rollout.sampler_ranks

    @property
    def samplers(self) -> int:
        """Ranks that sample, whether or not they also train."""
        return self.sampler_ranks or self.launch.world_size

    @property
    def trainer_ranks(self) -> int:
        return self.launch.world_size - self.sampler_ranks

    @property
    def keeps_reading_its_start(self) -> bool:
        """Whether a resumed run reads the weights that RL began with: as a reference, or as an adapter's base."""
        return bool(self.algorithm.kl or self.lora.rank or self.algorithm.teacher.path == UNQUANTIZED)

    @property
    def sampler_borrows_weights(self) -> bool:
        """Whether it reads the trainer's own tensors. They are whole only on a lone rank."""
        same_policy = self.rollout.precision in (None, self.precision)
        return bool(self.lora.rank) and self.launch.world_size == 1 and same_policy

    @property
    def scales_activations_by_tensor(self) -> bool:
        """Whether either precision policy does. `sensitivity` samples with the trainer's."""
        return any(each and each.activation_scale == "tensor" for each in (self.precision, self.rollout.precision))

    @property
    def prompts_per_sampler(self) -> int:
        return -(-self.rollout.prompts_in_flight // self.samplers)

    @property
    def files(self) -> set[Path]:
        """The YAML files that it was read from."""
        return {location.file for location in self._locations.values() if location.file}

    def masked(self) -> dict[str, Any]:
        """Return its plain values without secrets, for checkpoints, trackers and messages."""
        return masked(self.model_dump(mode="json"))

    def sets(self, key: str) -> bool:
        """Whether a file or the command line gives this dotted key."""
        return tuple(key.split(".")) in self._locations

    def value(self, key: str) -> Any:
        """Return what a dotted key holds, or None if there is no such key."""
        value: Any = self
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
        return value

    def replaced(self, settings: Mapping[str, Any]) -> Self:
        """Return a copy with these dotted keys set. The values are not validated."""
        recipe = self
        for key, value in settings.items():
            recipe = _with_value(recipe, key.split("."), value)
        return recipe

    def for_own_loop(self) -> Self:
        recipe = self.replaced({"steps": 0})
        recipe._is_for_own_loop = True
        return recipe

    def without_training(self) -> Self:
        recipe = self.model_copy()
        recipe._trains = False
        return recipe

    def error(self, key: str | Key, problem: str, kind: type[UserError] = UserError) -> UserError:
        """Return an error that names `key` and the place that set it."""
        return kind(str(key_error(tuple(key.split(".")) if isinstance(key, str) else key, problem, self._locations)))


def _with_value(section: Any, key: list[str], value: Any) -> Any:
    name, *rest = key
    if isinstance(section, dict):
        return section | {name: _with_value(section[name], rest, value) if rest else value}
    return section.model_copy(update={name: _with_value(getattr(section, name), rest, value) if rest else value})


def key_error(key: Key, problem: str, locations: dict[Key, Location]) -> UserError:
    places = (locations[key[:size]] for size in range(len(key), -1, -1) if key[:size] in locations)
    return UserError(": ".join(str(part) for part in (next(places, ""), dotted(key), problem) if part))
