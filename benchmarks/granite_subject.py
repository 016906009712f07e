"""Granite 3.1 1B-A400M, loaded once, with projections that are switched between formats, and texts to measure it on."""

import json
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nvfp4_rl.config.load import load_recipe
from nvfp4_rl.config.precision import Precision
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.data.chat import Chat
from nvfp4_rl.data.task import Task
from nvfp4_rl.distributed.world import World
from nvfp4_rl.families.weight import Weight
from nvfp4_rl.jobs.assembly import Assembly, freeze
from nvfp4_rl.jobs.calibration import own_responses
from nvfp4_rl.jobs.inputs import model_folder, task_of, with_commits
from nvfp4_rl.jobs.planning import model_spec
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.projection import QuantizedProjection
from nvfp4_rl.precision.plan import resolve
from nvfp4_rl.precision.schemes import quantization
from nvfp4_rl.train.micro_batches import MicroBatchRunner
from nvfp4_rl.train.samples import Sample, Samples

ROW_TOKENS = 256


@dataclass
class Subject:
    recipe: Recipe
    runner: MicroBatchRunner
    chat: Chat
    task: Task
    test: Path
    model: LanguageModel
    projections: dict[Weight, QuantizedProjection]

    @classmethod
    def load(cls, world: World, train: Path, test: Path) -> "Subject":
        settings = [f"data.path={train}", f"data.eval_path={test}", "precision.overrides=[]", "rollout.exact=false"]
        settings.append("data.date=2025-01-01")  # Granite's chat template says the date
        recipe = with_commits(load_recipe("granite_moe_gsm8k.yaml", settings))
        job = Assembly(recipe, model_spec(recipe), world)
        blueprint = job.blueprint(resolve(recipe.precision, job.spec), exact=False, recompute=True)
        model = freeze(job.model(blueprint, model_folder(recipe)))
        projections = {weight: module for weight, module in model.named_weights() if weight.is_routed}
        chat = job.chat
        return cls(recipe, MicroBatchRunner(world, 2048), chat, task_of(recipe, chat, None), test, model, projections)

    def built_with(self, precision: Precision) -> LanguageModel:
        """Return another copy, for what `use` cannot switch."""
        job = Assembly(self.recipe, self.model.blueprint.spec, self.runner.world)
        return freeze(job.model(job.blueprint(resolve(precision, job.spec), exact=False), model_folder(self.recipe)))

    def plain_text(self, rows: int, predictions: int = ROW_TOKENS) -> list[Sample]:
        """The problems with their published solutions, end to end, cut into rows."""
        problems = [json.loads(line) for line in self.test.read_text().splitlines()[: 4 * rows]]
        text = "".join(f"{problem['question']}\n{problem['answer']}\n\n" for problem in problems)
        tokens = np.array(self.chat.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        starts = range(0, rows * ROW_TOKENS, ROW_TOKENS)
        return [Sample(tokens[start : start + predictions + 1], np.arange(1, predictions + 1)) for start in starts]

    def own_responses(self, prompts: int, max_tokens: int) -> Samples:
        """What the policy says to training problems, with all its experts in NVFP4."""
        recipe = self.recipe.replaced({"rollout.max_tokens": max_tokens, "rollout.prompts": prompts})
        job = Assembly(recipe, self.model.blueprint.spec, self.runner.world)
        samplers = job.colocated_samplers(job.sampler(self.model.blueprint.plan))
        with closing(samplers):
            samplers.update(self.model, version=0)
            return own_responses(recipe, self.task, samplers, prompts)

    def use(self, precision: Precision) -> list[Weight]:
        """Return the projections that `precision` leaves in BF16, for the caller to bypass."""
        plan = resolve(precision, self.model.blueprint.spec)
        for choice in plan.quantized:
            projection = self.projections[choice.weight]
            how = quantization(choice.format, precision)
            assert how
            projection.quantization = how
            if how.weights != projection.packed.scheme:
                projection.packed = projection.backend.packed_weights(projection.packed.shape, how.weights)
                projection.refresh()
        return [weight for weight in self.projections if plan.choices[weight.name].format == "bf16"]
