"""Which model `algorithm.teacher` is, and whether it can teach the policy."""

from typing import NamedTuple

from nvfp4_rl.config.algorithm import TEACHER, UNQUANTIZED
from nvfp4_rl.config.recipe import Model, Recipe
from nvfp4_rl.errors import SettingError
from nvfp4_rl.families.loading import load_spec
from nvfp4_rl.families.spec import ModelSpec
from nvfp4_rl.jobs.planning import expert_ranks
from nvfp4_rl.precision.plan import PrecisionPlan, resolve


class TeacherModel(NamedTuple):
    spec: ModelSpec
    plan: PrecisionPlan


def teacher_model(recipe: Recipe, policy: ModelSpec) -> TeacherModel | None:
    """Return None if it takes no model of its own: an adapter's policy can be its own start. Downloads a config."""
    settings = recipe.algorithm.teacher
    if settings.path is None or (settings.path == UNQUANTIZED and recipe.lora.rank):
        return None
    try:
        spec = policy
        if settings.path != UNQUANTIZED:
            spec = load_spec(Model(path=settings.path, revision=settings.revision), {})
    except SettingError as error:
        raise SettingError(TEACHER, error.problem.removesuffix(" Give its keys in model.config.")) from None
    return TeacherModel(spec, resolve(settings.precision, spec, ("algorithm", "teacher", "precision")))


def check_teacher(recipe: Recipe, policy: ModelSpec) -> None:
    """It runs on the trainer's ranks, in their layout."""
    teacher = teacher_model(recipe, policy)
    if teacher is None or teacher.spec is policy:
        return
    spec = teacher.spec
    if spec.quantized_as:
        raise recipe.error(TEACHER, "it is already quantized. Name its original, and set algorithm.teacher.precision.")
    if spec.moe and spec.moe.experts % (ranks := expert_ranks(recipe, policy)):
        raise recipe.error("parallel.expert", f"{ranks} ranks cannot share the teacher's {spec.moe.experts} experts.")
    if len(spec.layers) % recipe.parallel.pipeline:
        raise recipe.error("parallel.pipeline", f"must divide the teacher's {len(spec.layers)} layers.")
    if (length := recipe.longest_sampled_sequence) > spec.max_positions:
        raise recipe.error(TEACHER, f"sequences reach {length} tokens, and it has {spec.max_positions} positions.")
