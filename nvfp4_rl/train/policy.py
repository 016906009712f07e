"""The object that a training loop drives. It lets the trainer and the samplers take turns."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nvfp4_rl.checkpoint.adapters import load_adapters, save_adapters
from nvfp4_rl.checkpoint.carried import link_carried
from nvfp4_rl.checkpoint.files import atomic_folder, verify
from nvfp4_rl.checkpoint.input_profiles import save_input_profiles
from nvfp4_rl.checkpoint.megatron import save_megatron
from nvfp4_rl.checkpoint.run_folder import check_still_held
from nvfp4_rl.checkpoint.saved import DRAFTER_FOLDER, Saved
from nvfp4_rl.data.chat import Chat
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.rollout.episodes import Assignment, Group
from nvfp4_rl.rollout.samplers import Samplers
from nvfp4_rl.train.micro_batches import Objective, Scorer, Scores
from nvfp4_rl.train.samples import AnySamples
from nvfp4_rl.train.trainer import Trainer


class Policy:
    """Every training rank makes the same calls. Sampling always uses the newest weights.

    Attributes:
        version: how many times the samplers have received newly trained weights. In RL, the steps that are done.
    """

    def __init__(
        self, trainer: Trainer, chat: Chat, samplers: Samplers | None = None, releases_gradients: bool = False
    ) -> None:
        """One without `samplers` only trains. One that `releases_gradients` frees their memory while it samples."""
        self.trainer = trainer
        self.model = trainer.model
        self.world = trainer.world
        self.drafter = trainer.runner.drafter
        self.chat = chat
        self.version = 0
        self.carried: Path | None = None  # the run's copy, which the first rank saves with whole weights
        self._samplers = samplers
        if samplers and self.drafter:
            samplers.drafter_weights = self.drafter.weights
        self._releases_gradients = releases_gradients
        self._is_sampling = False  # whether the samplers have the newest weights, and their memory
        self._has_stepped = False  # since they last got weights

    def sample(self, assignments: Sequence[Assignment]) -> list[Group]:
        """Play each assignment's episodes to their end."""
        return self._ready_samplers().sample(assignments)

    def start(self, assignments: Sequence[Assignment]) -> None:
        """Begin to play. With overlap, these go on while the policy trains."""
        self._ready_samplers().start(assignments)

    def wait(self) -> list[Group]:
        """Return the groups of `start` that have finished since the last call."""
        return self._ready_samplers().wait()

    def score(
        self, samples: AnySamples, model: LanguageModel | None = None, scorer: Scorer | None = None
    ) -> dict[int, Scores]:
        """Run the policy or another `model` without gradients, and return the scores of this rank's own samples."""
        self.pause_sampling()
        return self.trainer.runner.score(model or self.model, samples, scorer)

    def mean(self, samples: AnySamples, name: str, scorer: Scorer | None = None) -> float:
        """Return the mean of one of the policy's scores, over the tokens of all samples."""
        self.pause_sampling()
        return self.trainer.runner.mean(self.model, samples, name, scorer)

    def forward_backward(self, samples: AnySamples, objective: Objective, is_last: bool = False) -> dict[str, float]:
        """Add the objective's gradient to that of the next update, and return its statistics. Calls add up."""
        self.pause_sampling()
        return self.trainer.forward_backward(samples, objective, is_last)

    def optim_step(self, lr_scale: float = 1.0) -> dict[str, Any]:
        """Update the weights, and return the gradient's norm and the guard's verdict."""
        self.pause_sampling()
        self._has_stepped = True
        return self.trainer.optim_step(lr_scale)

    def save(self, target: Path, state: dict[str, Any]) -> None:
        """Write a checkpoint, whose `state.json` also gets `state`. docs/checkpoints.md has its layout."""
        check_still_held()
        with atomic_folder(target, state | {"recent_norms": self.trainer.guard.recent_norms}, self.world) as folder:
            self.save_model(folder / "weights")
            if self.world.rank == 0:
                save_input_profiles(self.model.input_profiles, folder)
            (folder / "training").mkdir(exist_ok=True)
            self.trainer.save(folder / "training")
            if self.drafter:
                self.drafter.save(folder / DRAFTER_FOLDER)

    def save_model(self, folder: Path) -> None:
        """Write the weights or the adapter, with config and tokenizer."""
        folder.mkdir(exist_ok=True)
        if self.model.blueprint.adapters:
            save_adapters(self.model, folder)
        else:
            save_megatron(self.model, folder)
        if self.world.rank == 0:
            (folder / "config.json").write_text(json.dumps(self.model.blueprint.spec.config, indent=2))
            generation = {**self.chat.generation_config, "eos_token_id": sorted(self.chat.stop_tokens)}
            (folder / "generation_config.json").write_text(json.dumps(generation))
            self.chat.save_tokenizer(folder)
            if self.carried:
                link_carried(self.carried, folder)

    def restore(self, saved: Saved, with_optimizer: bool = True) -> None:
        """Go on from a checkpoint. The model must have been built with its weights, unless they are an adapter's."""
        self.pause_sampling()
        if self.model.blueprint.adapters:
            load_adapters(self.model, saved.weights, self.world)
        verify(saved, saved.files(saved.folder / "training"), self.world)
        self.trainer.load(saved.folder / "training", with_optimizer)
        self.trainer.guard.recent_norms = saved.state["recent_norms"]
        self.version = saved.step
        self._has_stepped = False

    def sync_weights(self) -> None:
        """Give the samplers the newest weights now, and not only when they are next needed."""
        if self._is_sampling or self._samplers is None:
            return
        self.release_gradients()
        self.version += self._has_stepped
        self._samplers.update(self.model, self.version)
        self._is_sampling = True
        self._has_stepped = False

    def pause_sampling(self) -> None:
        """Give the trainer the samplers' memory, if they share a card and can release it."""
        if self._samplers and self._is_sampling:
            self._samplers.pause()
        self._is_sampling = False

    def release_gradients(self) -> None:
        """Free their memory, if it is to be freed and they are part of no update to come."""
        if self._releases_gradients and not self.trainer.has_gradient:
            self.trainer.release_gradients()

    def _ready_samplers(self) -> Samplers:
        assert self._samplers, "this policy only trains"
        self.sync_weights()
        return self._samplers
