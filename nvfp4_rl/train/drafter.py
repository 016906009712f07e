"""Training the block drafter on the hidden states of the policy's own micro-batches. It gives nothing back to them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor

from nvfp4_rl.checkpoint.shards import save_tensors
from nvfp4_rl.checkpoint.speculators import StoredDrafter, write_drafter
from nvfp4_rl.config.recipe import Speculation
from nvfp4_rl.distributed.world import World
from nvfp4_rl.drafters.block_loss import BlockLoss, Lesson, Teacher
from nvfp4_rl.drafters.block_network import BlockNetwork
from nvfp4_rl.drafters.block_weights import DrafterWeights, by_name
from nvfp4_rl.families.block_drafter import DrafterSpec
from nvfp4_rl.model.batch import Batch, to_device
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.train.sharded_adam import ShardedAdam

_WARMUP_UPDATES = 20


class DrafterTrainer:
    """It lives on the last pipeline stage, sharded over the data-parallel ranks. Every rank makes the same calls."""

    def __init__(
        self,
        spec: DrafterSpec,
        start: StoredDrafter,
        policy: LanguageModel,
        world: World,
        settings: Speculation,
        seed: int,
    ) -> None:
        self.spec = spec
        self._policy = policy
        self._world = world
        self._settings = settings
        self._seed = seed
        # A wider layer sums more changes, and a trained drafter has more to lose.
        self._lr = settings.lr or (0.1 if settings.drafter else 1.0) / max(spec.hidden_size, 256)
        self._length = len(start.weights.values)
        self._tokens = start.weights.tokens.to(world.device)
        self._unused = start.unused
        ranks = world.pg_collection.dp
        self._adam = ShardedAdam(start.weights.values, ranks, world.device) if policy.post_process else None
        self._updates = 0
        self._teacher: Teacher | None = None
        self._noted: tuple[Batch, Tensor, Tensor] | None = None
        self._sums = torch.zeros(2, device=world.device)  # of the losses, and of their weights

    def weights(self) -> DrafterWeights:
        """Return them whole, on every rank."""
        values = self._adam.gathered()[: self._length] if self._adam else self._policy.blueprint.empty(self._length)
        stages = self._world.pg_collection.pp
        if stages.size() > 1:
            dist.broadcast(values, group=stages, group_src=stages.size() - 1)
        return DrafterWeights(values, self._tokens)

    def begin(self, temperature: float) -> None:
        """Get ready for a pass over micro-batches."""
        policy = self._policy
        embeddings = _embeddings_for_the_last_stage(policy)
        if policy.post_process:
            divisor = temperature * policy.blueprint.spec.logit_divisor
            self._teacher = Teacher(embeddings, policy.shared_or_own_head().detach(), divisor)
        self._noted = None
        self._sums.zero_()

    def note(self, batch: Batch, hidden: Tensor, scored_rows: Tensor) -> None:
        """Keep a micro-batch for `learn`, which had better wait until the policy's backward has freed its memory."""
        self._noted = batch, hidden.detach(), scored_rows

    def learn(self) -> None:
        """Take the updates on what was noted. A rank with no scored token still takes part in them."""
        if noted := self._noted:
            self._noted = None
            for lesson in self._lessons(*noted):
                self._update(lesson)

    def end(self) -> float:
        """Return the mean loss since `begin`."""
        self.learn()
        self._teacher = None
        loss, weight = map(sum, zip(*self._world.gather([self._sums.tolist()]), strict=True))
        return loss / weight if weight else 0.0

    def save(self, folder: Path) -> None:
        """Write the drafter, and each rank's share of its optimizer."""
        folder.mkdir(exist_ok=True)
        weights = self.weights()
        if self._world.rank == 0:
            write_drafter(folder, self.spec, StoredDrafter(weights, self._unused))
        if self._adam:
            save_tensors(self._adam.state | {"updates": torch.tensor(self._updates)}, self._optimizer_file(folder))

    def load_optimizer(self, folder: Path) -> None:
        """It must have been saved under the same layout."""
        if self._adam:
            stored = load_file(self._optimizer_file(folder))
            self._updates = int(stored["updates"])
            for name, tensor in self._adam.state.items():
                tensor.copy_(stored[name])

    def _optimizer_file(self, folder: Path) -> Path:
        return folder / f"optimizer-{self._world.pg_collection.dp.rank()}.safetensors"

    def _lessons(self, batch: Batch, hidden: Tensor, scored_rows: Tensor) -> Iterator[Lesson | None]:
        """Each update draws its anchors from one run of the scored tokens, so that it needs only their contexts."""
        random = np.random.default_rng([self._seed, self._updates, self._world.rank])
        is_scored = torch.zeros_like(batch.tokens, dtype=torch.bool).index_fill_(0, scored_rows.long(), True)
        # Places are those of whole sequences, end to end. No scored row has two.
        row_at = batch.as_keys(torch.arange(len(hidden), device=hidden.device))
        positions = batch.positions[row_at].cpu().numpy()
        for run in np.array_split(is_scored[row_at].nonzero()[:, 0].cpu().numpy(), self._settings.updates):
            if not len(run):
                yield None
                continue
            anchors = random.choice(run, min(len(run), self._settings.anchors), replace=False)
            start = run[0] - positions[run[0]]
            places = slice(start, run[-1] + self.spec.most_drafts)
            rows = places if batch.key_rows is None else row_at[places]  # a slice copies no hidden states
            yield Lesson(
                batch.tokens[rows],
                batch.positions[rows],
                [tap[rows] for tap in batch.tapped(self.spec.taps)],
                hidden[rows],
                is_scored[rows],
                to_device(anchors - start, self._world.device),
            )

    def _update(self, lesson: Lesson | None) -> None:
        assert self._adam and self._teacher
        values = self._adam.gathered()
        gradient = torch.zeros_like(values)
        if lesson:
            weights = {name: view.requires_grad_() for name, view in by_name(self.spec, values).items()}
            for name, view in by_name(self.spec, gradient).items():
                weights[name].grad = view
            blueprint = self._policy.blueprint
            network = BlockNetwork(self.spec, blueprint.backend.fastest, blueprint.spec.max_positions, weights)
            self._sums += BlockLoss(network, self._tokens, self._teacher).backward(lesson)
        self._updates += 1
        self._adam.step(gradient, self._lr * min(self._updates / _WARMUP_UPDATES, 1.0))


def _embeddings_for_the_last_stage(policy: LanguageModel) -> Tensor:
    stages = policy.pg_collection.pp
    spec = policy.blueprint.spec
    if policy.post_process and spec.tied_embeddings:
        return policy.shared_or_own_head().detach()
    if spec.tied_embeddings:
        return policy.blueprint.empty(0)
    if policy.pre_process:
        embeddings = policy.embedding.word_embeddings.weight.detach()
    else:
        embeddings = policy.blueprint.empty(spec.vocabulary, spec.hidden_size)
    if stages.size() > 1:
        dist.broadcast(embeddings, group=stages, group_src=0)
    return embeddings
