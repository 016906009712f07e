"""Running samples through a model in micro-batches, under Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from nvfp4_rl.distributed.world import World
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.train.packing import MicroBatch, Sample, filler, micro_batch, split

Scores = dict[str, Tensor]  # per scored token: "logprobs", "entropy", and with a value head "values"
Statistics = dict[str, Tensor]  # summed over all micro-batches, or maximized if the name ends in "_max"
Objective = Callable[[Scores, MicroBatch], tuple[Tensor, Statistics]]


@dataclass(frozen=True)
class Passes:
    """Every rank passes the same samples and computes its share. Either all of them have a holder, or none has."""

    world: World
    micro_batch_tokens: int
    temperature: float = 1.0
    balance_loss: float = 0.0

    def backward(self, model: Any, samples: Sequence[Sample], objective: Objective) -> dict[str, float]:
        """Accumulate the gradient of the sum of `objective`, and return its statistics. `model` may be in DDP."""

        def finish(scores: Scores, micro: MicroBatch) -> tuple[Tensor, Statistics]:
            loss, statistics = objective(scores, micro)
            return loss, {name: value.detach() for name, value in (statistics | {"loss": loss}).items()}

        local = self._run(model, samples, finish, forward_only=False)
        parts = self._all_statistics([{name: value.item() for name, value in part.items()} for part in local])
        return {name: (max if name.endswith("_max") else sum)(part[name] for part in parts) for name in parts[0]}

    @torch.no_grad()
    def score(self, model: LanguageModel, samples: Sequence[Sample]) -> list[Scores]:
        """Return each sample's scores, on the CPU. Those of a sample that another rank holds are empty."""

        def finish(scores: Scores, micro: MicroBatch) -> tuple[Tensor, list[tuple[int, Scores]]]:
            sizes = [samples[number].scored_count for number in micro.members]
            pieces = {name: values.cpu().split(sizes) for name, values in scores.items() if sizes}
            each = [{name: piece[place].clone() for name, piece in pieces.items()} for place in range(len(sizes))]
            return micro.rows.new_zeros((), dtype=torch.float32), list(zip(micro.members, each, strict=True))

        local = self._run(model, samples, finish, forward_only=True)
        return self._all_scores([pair for part in local for pair in part], samples)

    def _all_statistics(self, local: list[dict[str, float]]) -> list[dict[str, float]]:
        return self.world.gather(local)

    def _all_scores(self, local: list[tuple[int, Scores]], samples: Sequence[Sample]) -> list[Scores]:
        if holders := _holders(samples):
            by_number = dict(self.world.exchange((holders[number], (number, scores)) for number, scores in local))
        else:
            by_number = dict(self.world.gather(local))
        return [by_number.get(number, {}) for number in range(len(samples))]

    def _fetched(self, samples: Sequence[Sample], bins: list[list[int]]) -> Sequence[Sample]:
        """Return the samples with the arrays of those in this rank's `bins`, which their holders send."""
        if not (holders := _holders(samples)):
            return samples
        addressed = []
        for rank, its_bins in enumerate(self.world.gather([bins])):
            wanted = [number for members in its_bins for number in members]
            addressed += [(rank, (number, samples[number])) for number in wanted if holders[number] == self.world.rank]
            needs_filler = not all(its_bins) and 0 not in wanted  # an empty micro-batch runs a stub of sample 0
            if needs_filler and holders[0] == self.world.rank:
                addressed.append((rank, (0, filler(samples[0]))))
        arrived = dict(self.world.exchange(addressed))
        return [arrived.get(number, sample) for number, sample in enumerate(samples)]

    def _run(
        self,
        runner: Any,
        samples: Sequence[Sample],
        finish: Callable[[Scores, MicroBatch], tuple[Tensor, Any]],
        forward_only: bool,
    ) -> list[Any]:
        model: LanguageModel = getattr(runner, "module", runner)
        ranks = self.world.pg_collection.dp
        lengths = [sample.length - 1 for sample in samples]
        bins = split(lengths, self.micro_batch_tokens, ranks.size())[ranks.rank() :: ranks.size()]
        samples = self._fetched(samples, bins)

        def forward_step(members: Iterator[list[int]], runner: Any) -> tuple[Tensor, Callable[..., Any]]:
            micro = micro_batch(samples, next(members), self.world.device)
            share = sum(lengths[number] for number in micro.members) / sum(lengths)
            hidden = runner(replace(micro.batch, balance_weight=self.balance_loss * share))

            def on_last_stage(hidden: Tensor) -> tuple[Tensor, int, Any]:
                loss, result = finish(self._scores(model, hidden[:, 0].index_select(0, micro.rows), micro), micro)
                return loss, 0, result  # the 0 is a token count, which our losses do not need

            return hidden, on_last_stage

        return get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(bins),
            model=runner,
            num_microbatches=len(bins),
            seq_length=self.micro_batch_tokens,
            micro_batch_size=1,
            forward_only=forward_only,
        )

    def _scores(self, model: LanguageModel, hidden: Tensor, micro: MicroBatch) -> Scores:
        logprobs, entropy = model.logprobs(hidden, micro.targets, self.temperature)
        values = {"values": model.values(hidden)} if model.blueprint.value_head else {}
        return {"logprobs": logprobs, "entropy": entropy, **values}


def _holders(samples: Sequence[Sample]) -> list[int]:
    return [sample.holder for sample in samples if sample.holder is not None]
