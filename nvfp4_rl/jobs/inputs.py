"""Fetching what a job reads. A launcher calls this too, so that a queued job finds everything in the hub's cache."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from nvfp4_rl.checkpoint.fingerprints import fingerprint_of_each
from nvfp4_rl.checkpoint.huggingface import check_huggingface
from nvfp4_rl.checkpoint.input_profiles import PROFILES
from nvfp4_rl.checkpoint.megatron import is_megatron_checkpoint
from nvfp4_rl.checkpoint.saved import Saved, latest_of, latest_of_any_stage
from nvfp4_rl.checkpoint.speculators import read_drafter
from nvfp4_rl.checkpoint.stages import PRETRAINING, SFT, Stage
from nvfp4_rl.config.algorithm import TEACHER, UNQUANTIZED
from nvfp4_rl.config.paths import DRAFTER, hub_inputs, revision_keys
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.data import hub
from nvfp4_rl.data.chat import Chat, byte_tokenizer
from nvfp4_rl.data.corpus import Corpus, load_corpus
from nvfp4_rl.data.released import document_reader, loader_for
from nvfp4_rl.data.sft_corpus import load_sft_corpus
from nvfp4_rl.data.task import DataState, Task
from nvfp4_rl.distributed.world import World
from nvfp4_rl.errors import SettingError, blaming
from nvfp4_rl.families.json_files import check_tokenizer_files, end_tokens, read_object
from nvfp4_rl.families.loading import hub_download
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.checks import inspect_rewards
from nvfp4_rl.jobs.drafter import drafter_folder, drafter_spec
from nvfp4_rl.jobs.planning import recipe_of
from nvfp4_rl.jobs.resuming import changes, check_content, check_same_model
from nvfp4_rl.jobs.teacher import teacher_model
from nvfp4_rl.model.language_model import LanguageModel

_TOKENIZER_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_OWN_TOKENIZER_FILES = [
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "*.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "*processor_config.json",  # engines want a multimodal model's
    "chat_template.*",
    "additional_chat_templates/*",
]
_WEIGHT_FILES = ["*.json", "model*.safetensors", PROFILES]

logger = logging.getLogger(__name__)


def with_commits(recipe: Recipe) -> Recipe:
    """Pin each hub input to a commit: that of the revision it is given, else the run's, else the newest."""
    saved = latest_of_any_stage(Path(recipe.output_dir))
    commits = {}
    for key, name in hub_inputs(recipe).items():
        revision_key = revision_keys(recipe)[key]
        revision = recipe.value(revision_key)
        if revision is None and saved and recipe_of(saved).value(key) == name:
            revision = recipe_of(saved).value(revision_key)
        with blaming(key):
            if key.startswith("model.") or key in (DRAFTER, TEACHER):
                commits[revision_key] = hub_download(name, revision, ["*config.json"]).name
            else:
                commits[revision_key] = hub.commit_of(name, revision)
    return recipe.replaced(commits)


def fetch_and_check(recipe: Recipe, spec: ModelSpec, saved: Saved | None) -> None:
    """Download all that the job will read, and raise what it would raise about that."""
    chat = load_chat(recipe, spec)
    task = task_of(recipe, chat, saved)
    if recipe.sft.steps and not saved:
        corpus_of(SFT, recipe, spec, chat, task)
    if (folder := teacher_folder(recipe, spec, chat)) and not is_megatron_checkpoint(folder):
        with blaming(TEACHER):
            check_huggingface(_teacher_spec(recipe, spec), folder)
    if saved:
        check_unchanged(saved, recipe, spec, task, chat)
    if not saved or recipe.keeps_reading_its_start:
        folder = model_folder(recipe)
        if folder and not is_megatron_checkpoint(folder):
            check_huggingface(spec, folder)
    if drafter := drafter_spec(recipe, spec):
        with blaming(DRAFTER):
            if folder := drafter_folder(recipe):
                read_drafter(folder, drafter)


def task_of(recipe: Recipe, chat: Chat, saved: Saved | None) -> Task:
    """Return the task of the run that `saved` belongs to, or of a new one."""
    if recipe.data.path is None:
        return Task([])
    stored = saved.state.get("beginning") if saved else None
    if saved and saved.is_branch and any(key.startswith("data.path") for key in changes(saved, recipe)):
        stored = None
    return load_task(recipe, chat, DataState(**stored) if stored else None)


def corpus_of(stage: Stage, recipe: Recipe, spec: ModelSpec, chat: Chat, task: Task) -> Corpus:
    begun = latest_of(stage, Path(recipe.output_dir))
    if stage is SFT:
        withheld = begun.state.get("withheld", []) if begun and begun.is_result else None
        return load_sft_corpus(recipe.sft, recipe.seed, chat, spec.max_positions, task, withheld)
    read = document_reader(begun.state.get("beginning", {}) if begun else {})
    return load_corpus(recipe.pretrain, recipe.seed, chat, read)


def load_task(recipe: Recipe, chat: Chat, state: DataState | None = None, trains: bool = True) -> Task:
    """Load the recipe's data as a run with this `state` reads it. A new run has none yet."""
    state = state or DataState(holds_out=recipe.data.eval_path is None)
    loader = loader_for(state)(recipe.data, recipe.eval, chat, inspect_rewards(recipe).signatures, state)
    return loader.load(trains)


def fingerprints(task: Task, chat: Chat) -> dict[str, str]:
    """Return the fingerprints of the inputs that must not change during a run, by their keys."""
    return {"model.tokenizer": chat.fingerprint} | ({"data.path": task.fingerprints.training} if task.training else {})


def check_unchanged(saved: Saved, recipe: Recipe, spec: ModelSpec, task: Task, chat: Chat) -> None:
    check_same_model(saved, recipe, spec)
    may_have_other_data = saved.is_branch or recipe.is_for_own_loop
    check_content(saved, recipe, fingerprints(Task([]) if may_have_other_data else task, chat))


def base_folder(recipe: Recipe, saved: Saved) -> Path | None:
    """Return where the base of a saved adapter is to be read, or None if it is random."""
    if recipe_of(saved).pretrain.steps:
        return saved.run / PRETRAINING.result
    return model_folder(recipe)


def checked_base(model: LanguageModel, world: World, saved: Saved | None) -> dict[str, str]:
    """Return the fingerprints of an adapter's base, and refuse another base than that of `saved`."""
    now = fingerprint_of_each(model, world)
    if saved and (changed := [name for name in now if now[name] != saved.state["base"][name]]):
        example = model.blueprint.plan.choices[changed[0]].weight.label
        problem = f"the adapter's base has changed since {saved.folder} was saved, in {example} for one."
        then = recipe_of(saved)
        if then.model.path is None and not then.pretrain.steps:
            raise SettingError("seed", f"{problem} A random base needs the same seed and kind of device.")
        key = "pretrain" if then.pretrain.steps else "model.path"
        raise SettingError(key, f"{problem} Put it back, or set another output_dir.")
    return now


def model_folder(recipe: Recipe) -> Path | None:
    return None if recipe.model.path is None else _folder(recipe, "model.path", _WEIGHT_FILES)


def teacher_folder(recipe: Recipe, spec: ModelSpec, chat: Chat) -> Path | None:
    """Return the weights of a teacher that is another model. Refuse one to which a token means something else."""
    if recipe.algorithm.teacher.path in (None, UNQUANTIZED):
        return None
    own = chat.tokenizer.get_vocab()
    if (vocabulary := _teacher_spec(recipe, spec).vocabulary) <= max(own.values()):
        raise recipe.error(TEACHER, f"it needs the policy's tokenizer of {len(own)} tokens, and has {vocabulary}.")
    folder = _folder(recipe, TEACHER, _TOKENIZER_FILES)
    if any(folder.glob("tokenizer*")):
        theirs = _load_tokenizer(recipe, TEACHER, folder).get_vocab()
        if differing := [text for text, token in own.items() if theirs.get(text) != token]:
            example = min(differing, key=own.__getitem__)
            problem = f"{len(differing):,} tokens differ, such as {example!r}, which is {own[example]} to the policy"
            raise recipe.error(TEACHER, f"it needs the policy's tokenizer, and {problem}.")
    else:
        logger.warning(f"The teacher in {folder} has no tokenizer, so nothing shows that it is the policy's.")
    return _folder(recipe, TEACHER, _WEIGHT_FILES)


def load_chat(recipe: Recipe, spec: ModelSpec) -> Chat:
    key = "model.tokenizer" if recipe.model.tokenizer else "model.path"
    files = {}
    if recipe.model.tokenizer == "bytes":
        tokenizer = byte_tokenizer()
    else:
        folder = _folder(recipe, key, _TOKENIZER_FILES)
        if not any(folder.glob("tokenizer*")):
            raise recipe.error(key, f"{recipe.value(key)} has no tokenizer. Name one in model.tokenizer.")
        tokenizer = _load_tokenizer(recipe, key, folder)
        own = [file for pattern in _OWN_TOKENIZER_FILES for file in folder.glob(pattern) if file.is_file()]
        files = {str(file.relative_to(folder)): file.read_bytes() for file in own}
    if len(tokenizer) > spec.vocabulary:
        raise recipe.error(key, f"the tokenizer has {len(tokenizer)} tokens, and vocab_size is {spec.vocabulary}.")
    if recipe.data.chat_template and tokenizer.chat_template is None:
        raise recipe.error(key, "the tokenizer has no chat template. For plain text set data.chat_template=false.")
    stop_tokens = set(recipe.rollout.stop_tokens)
    generations = [_generation_config(recipe, each) for each in ("model.tokenizer", "model.path")]
    with blaming("model"):
        for config in ({"eos_token_id": tokenizer.eos_token_id}, spec.config, spec.text_config, *generations):
            stop_tokens.update(end_tokens(config))
    chat = Chat(
        tokenizer,
        frozenset(stop_tokens),
        template=recipe.data.chat_template,
        template_kwargs=recipe.data.chat_template_kwargs,
        generation_config=generations[0] | generations[1],
        stop_strings=recipe.rollout.stop_strings,
        stop_in_thoughts=recipe.rollout.stop_in_thoughts,
        today=recipe.data.date,
        files=files,
    )
    return replace(chat, stop_tokens=chat.stop_tokens | chat.ends_of_turn)


def _teacher_spec(recipe: Recipe, policy: ModelSpec) -> ModelSpec:
    teacher = teacher_model(recipe, policy)
    return teacher.spec if teacher else policy


def _load_tokenizer(recipe: Recipe, key: str, folder: Path) -> Any:
    with blaming(key):
        check_tokenizer_files(folder)
    try:
        return AutoTokenizer.from_pretrained(folder, clean_up_tokenization_spaces=False, trust_remote_code=False)
    except Exception as error:  # for a malformed file, the tokenizers library raises the base class
        cause = str(error).strip().partition("\n")[0]
        way_out = "Code in a model's folder is never run: name a folder with a tokenizer.json in model.tokenizer."
        raise recipe.error(key, f"its tokenizer cannot be loaded: {cause} {way_out}") from None


def _generation_config(recipe: Recipe, key: str) -> dict[str, Any]:
    if recipe.value(key) in (None, "bytes"):
        return {}
    file = _folder(recipe, key, ["*config.json"]) / "generation_config.json"
    with blaming(key):
        return read_object(file)


def _folder(recipe: Recipe, key: str, patterns: list[str]) -> Path:
    name = recipe.value(key)
    revision = recipe.value(revision_keys(recipe)[key])
    with blaming(key):
        return hub_download(name, revision, patterns) if key in hub_inputs(recipe) else Path(name)
