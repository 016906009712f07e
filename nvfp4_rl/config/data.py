"""The `data` section."""

import datetime
import re
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, PrivateAttr, TypeAdapter

from nvfp4_rl.config.fields import Fraction, Positive, Section, Untyped
from nvfp4_rl.errors import Key

_GENERATORS = ("addition", "multiplication", "nim", "calculator", "comparison", "series", "word_problems")
GENERATED = tuple(f"generated:{name}" for name in _GENERATORS)
NO_REWARD = "none"

_FUNCTION = re.compile(r"(.+\.py|(?!generated:)[A-Za-z_][\w.]*):[A-Za-z_]\w*")
_NAME = re.compile(r"[\w-]+")  # it becomes a part of dotted keys and of metrics' names
# What a set takes from the training set of its name, or else from `data`. It takes each group whole or not at all.
_INHERITED = (
    ("reward", "reward_weights", "environment"),
    ("environment_kwargs",),
    ("prompt_column", "prompt_template"),
    ("answer_column",),
    ("system_prompt",),
    ("instruction",),
    ("max_generated",),
)


def names_a_function(text: str) -> bool:
    return bool(_FUNCTION.fullmatch(text))


def named_sets(value: Any) -> Any:
    """Bring a list or a mapping of sets into one form, `{name: {path: ...}}`. A list's are named for their files."""
    if isinstance(value, list):
        entries = [{"path": entry} if isinstance(entry, str) else entry for entry in value]
        value = {_name_of(entry): entry for entry in entries}
        if len(value) < len(entries):
            raise ValueError("two of these files have the same name. Name the sets, as in {a: FILE, b: FILE}")
    if not isinstance(value, dict):
        return value
    given = {name: entry for name, entry in value.items() if entry is not None}
    return {name: {"path": entry} if isinstance(entry, str) else entry for name, entry in given.items()}


def _name_of(entry: Any) -> str:
    if not isinstance(entry, dict) or not isinstance(entry.get("path"), str):
        raise ValueError(f"expected a path, or a mapping with 'path', not {entry!r}")
    path = entry["path"]
    file = path.rpartition(":")[2] if names_a_function(path) else PurePath(path.removeprefix("generated:")).name
    return "_".join(_NAME.findall(re.sub(r"\.[a-zA-Z]+(\.gz)?$", "", file)))


def _one_or_named(value: Any) -> Any:
    if isinstance(value, str):
        return str(value)
    sets = named_sets(value)
    if not isinstance(sets, dict) or not sets:
        raise ValueError(f"expected a path, a list of paths, or names with paths, not {value!r}")
    for name in sets:
        if not _NAME.fullmatch(name):
            raise ValueError(f"a set's name has letters, digits, '_' and '-', which {name!r} does not")
    return TypeAdapter(dict[str, Source]).validate_python(sets)


def _one_or_several(value: Any) -> Any:
    if isinstance(value, str):
        return str(value)
    if not isinstance(value, list) or not value or not all(isinstance(name, str) for name in value):
        raise ValueError(f"expected the name of a function or a list of them, not {value!r}")
    return [str(name) for name in value]


Functions = Annotated[str | list[str], PlainValidator(_one_or_several)]


class Source(Section):
    """One set of problems. `Data` says what its keys mean."""

    path: str
    revision: str | None = None
    subset: str | None = None
    split: str | None = None
    prompt_column: str | None = None
    prompt_template: str | None = None
    answer_column: str | None = None
    system_prompt: str | None = None
    instruction: str | None = None
    max_generated: Positive | None = None
    reward: Functions | None = None
    reward_weights: list[float] | None = None
    environment: str | None = None
    environment_kwargs: Untyped | None = None
    weight: Annotated[float, Field(gt=0)] | None = None  # for training
    samples: Positive | None = None  # for evaluation

    _keys: dict[str, Key] = PrivateAttr(default_factory=dict)

    def key(self, name: str) -> Key:
        """Return the place in the recipe that sets one of its values."""
        return self._keys.get(name, ("data", name))


Sources = Annotated[str | dict[str, Source], PlainValidator(_one_or_named), PlainSerializer(lambda value: value)]


class Data(Section):
    path: Sources | None = None
    """A hub name, a file, a folder, `generated:NAME` or `file.py:f`. Or [several sets](data.md#several-sets)."""
    max_generated: Positive = 100_000
    """The most problems to take from [a function that yields them](data.md#generated-problems)."""
    revision: str | None = None
    """A branch, tag or commit of a hub data set. The run records the commit, and resumes with that one."""
    split: str | None = None
    """The split of `path`. The default is `train`."""
    eval_path: Sources | None = None
    """Held-out problems, in the forms of `path`. Without it, a part of `path` is held out."""
    eval_revision: str | None = None
    """As `revision`, for `eval_path`."""
    eval_split: str | None = None
    """The split of `eval_path`. The default is `test`, or else `validation`."""
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The share of `path` to hold out if there is no `eval_path`."""
    subset: str | None = None
    """The subset, or config, of a hub data set or folder that has several."""
    prompt_column: str | None = None
    """Needed only if the columns are not recognized."""
    prompt_template: str | None = None
    """In place of a prompt column, a Jinja template over the row: `{{ question }} {{ options }}`."""
    answer_column: str | None = None
    """Needed only if the columns are not recognized."""
    system_prompt: str | None = None
    """A system message in front of an episode's first turn."""
    instruction: str = ""
    """Text to append to every prompt, or to its last message from the user."""
    chat_template: bool = True
    """Whether prompts go through the tokenizer's chat template."""
    chat_template_kwargs: Untyped = {}
    """Variables for the chat template, such as `enable_thinking`."""
    date: datetime.date | None = None
    """The day that a chat template takes for today. The run records its first day, and resumes with that one."""
    max_prompt_tokens: Positive = 2048
    """Longer prompts are counted, reported and left out."""
    reward: Annotated[Functions, BeforeValidator(lambda value: NO_REWARD if value is None else value)] = "math"
    """`math`, `exact`, `checksum` (a toy), `none`, or [your own](rewards.md) as `file.py:f`. A list is summed."""
    reward_weights: list[float] | None = None
    """A factor for each function in `reward`."""
    environment: str | None = None
    """Episodes of several turns in place of `reward`: `nim`, `calculator`, or [your own](rewards.md#environments)."""
    environment_kwargs: Untyped = {}
    """Keyword arguments for the environment or the reward. [Secrets](recipes.md#secrets) among them are masked."""
    concurrency: Positive = 64
    """The most [worker processes](rewards.md#where-they-run) for rewards and environments, for each sampler."""
    calls_per_worker: Positive | None = None
    """Async calls that may wait in one worker at the same time. By default 1,024, or 1 with `concurrency: 1`."""
    timeout: Annotated[float, Field(gt=0, le=1e6)] = 600
    """Seconds that a reward may take for one call, or an environment between two replies."""
    on_error: Literal["fail", "skip"] = "fail"
    """After a call that raises, exits or times out: save and end the job, or leave that episode out."""
    max_failed_share: Fraction = 0.5
    """With `skip`, the job still ends if more of a step's or an evaluation's episodes fail."""

    @property
    def calls_at_once(self) -> int:
        """In one worker. `concurrency: 1` is how users say that two calls must never overlap."""
        return self.calls_per_worker or (1 if self.concurrency == 1 else 1024)

    @property
    def has_rewards(self) -> bool:
        return any(each.environment or each.reward != NO_REWARD for each in self.training_sets().values())

    def training_sets(self) -> dict[str, Source]:
        """Return the training sets by name, with all that they inherit. A single path has the name ''."""
        return self._sets("", {})

    def evaluation_sets(self) -> dict[str, Source]:
        return self._sets("eval_", self.training_sets() if isinstance(self.path, dict) else {})

    def _sets(self, prefix: str, namesakes: dict[str, Source]) -> dict[str, Source]:
        given = getattr(self, f"{prefix}path")
        shared = Source.model_construct(**{name: getattr(self, name) for group in _INHERITED for name in group})
        if isinstance(given, str):
            own = {name: getattr(self, prefix + name) for name in ("path", "revision", "split")}
            keys: dict[str, Key] = {name: ("data", prefix + name) for name in own}
            return {"": self._completed(Source(**own), keys, shared)}
        sets = {}
        for name, source in (given or {}).items():
            keys = {field: ("data", f"{prefix}path", name, field) for field in Source.model_fields}
            sets[name] = self._completed(source, keys, namesakes.get(name, shared))
        return sets

    def _completed(self, source: Source, keys: dict[str, Key], parent: Source) -> Source:
        groups = [group for group in _INHERITED if all(getattr(source, name) is None for name in group)]
        inherited = {name: getattr(parent, name) for group in groups for name in group}
        completed = source.model_copy(update=inherited | {"subset": source.subset or parent.subset or self.subset})
        completed._keys = keys | {name: parent.key(name) for name in inherited}
        return completed
