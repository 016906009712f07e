"""Running samples through a model in micro-batches, under Megatron's pipeline schedule."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from nvfp4_rl.distributed.world import World
from nvfp4_rl.model.batch import Batch
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.rollout.prefixes import Prefix
from nvfp4_rl.train.context_parallel import ContextShare
from nvfp4_rl.train.drafter import DrafterTrainer
from nvfp4_rl.train.packing import MicroBatch, filler, micro_batch, split_by_prefix, worth_sharing
from nvfp4_rl.train.samples import AnySamples, Sample, Samples

# Per scored token: "logprobs", "entropy", and with a value head "values". If the samples have kept sets, the first two
# are within those, and "whole_logprobs" and "whole_entropy" are over the vocabulary. An objective also gets "hidden".
Scores = dict[str, Tensor]
Statistics = dict[str, Tensor]  # summed over all micro-batches, or maximized if the name ends in "_max"
Scorer = Callable[[Tensor, MicroBatch], Scores]  # from the hidden states that predict the scored tokens
Objective = Callable[[Scores, MicroBatch], tuple[Tensor, Statistics]]


@dataclass(frozen=True)
class MicroBatchRunner:
    """Every rank gives the same samples, and computes its share. Either all of them have an owner, or none has."""

    world: World
    micro_batch_tokens: int
    temperature: float = 1.0
    balance_loss: float = 0.0
    drafter: DrafterTrainer | None = None  # learns from every micro-batch that has a backward

    def backward(self, model: Any, samples: AnySamples, objective: Objective) -> dict[str, float]:
        """Accumulate the gradient of the sum of `objective`, and return its statistics. `model` may be in DDP."""

        def finish(scores: Scores, micro: MicroBatch) -> tuple[Tensor, Statistics]:
            loss, statistics = objective(scores, micro)
            return loss, {name: value.detach() for name, value in (statistics | {"loss": loss}).items()}

        def scorer(hidden: Tensor, micro: MicroBatch) -> Scores:
            return self._scores(getattr(model, "module", model), hidden, micro) | {"hidden": hidden}

        if self.drafter:
            self.drafter.begin(self.temperature)
        local = self._run(model, Samples.of(samples), finish, forward_only=False, scorer=scorer)
        parts = self._all_statistics([{name: value.item() for name, value in part.items()} for part in local])
        totals = {name: (max if name.endswith("_max") else sum)(part[name] for part in parts) for name in parts[0]}
        return totals | ({"drafter_loss": self.drafter.end()} if self.drafter else {})

    @torch.no_grad()
    def score(self, model: LanguageModel, samples: AnySamples, scorer: Scorer | None = None) -> dict[int, Scores]:
        """Return the scores of this rank's own samples, on the CPU and by their numbers."""
        numbered = Samples.of(samples)

        def finish(scores: Scores, micro: MicroBatch) -> tuple[Tensor, list[tuple[int, Scores]]]:
            sizes = [numbered.headers[number].loss_tokens for number in micro.members]
            parts = {name: values.cpu().split(sizes) for name, values in scores.items() if sizes}
            each = [{name: part[place] for name, part in parts.items()} for place in range(len(sizes))]
            return micro.rows.new_zeros((), dtype=torch.float32), list(zip(micro.members, each, strict=True))

        local = self._run(model, numbered, finish, forward_only=True, scorer=scorer)
        return dict(sorted(self._own_scores([pair for part in local for pair in part], numbered).items()))

    def mean(self, model: LanguageModel, samples: AnySamples, name: str, scorer: Scorer | None = None) -> float:
        """Return a score's mean over the scored tokens of all ranks."""
        numbered = Samples.of(samples)
        own = [(number, each[name].sum().item()) for number, each in self.score(model, numbered, scorer).items()]
        return math.fsum(dict(self.world.gather(own)).values()) / int(numbered.loss_tokens.sum())

    def _all_statistics(self, local: list[dict[str, float]]) -> list[dict[str, float]]:
        return self.world.gather(local)

    def _own_scores(self, local: list[tuple[int, Scores]], samples: Samples) -> dict[int, Scores]:
        if owners := _owners(samples):
            return dict(self.world.exchange((owners[number], (number, scores)) for number, scores in local))
        return dict(self.world.gather(local))

    def _prefixes(self, model: LanguageModel, samples: Samples) -> list[Prefix | None]:
        shares = model.shares_prefixes
        return [worth_sharing(header.prefix, header.length) if shares else None for header in samples.headers]

    def _fetched(self, samples: Samples, bins: list[list[int]]) -> dict[int, Sample]:
        """Return the samples in this rank's `bins`, which their owners send."""
        if not _owners(samples):
            return samples.own
        addressed = []
        for rank, its_bins in enumerate(self.world.gather([bins])):
            wanted = [number for members in its_bins for number in members]
            addressed += [(rank, (number, samples.own[number])) for number in wanted if number in samples.own]
            needs_filler = not all(its_bins) and 0 not in wanted  # an empty micro-batch runs a stub of sample 0
            if needs_filler and 0 in samples.own:
                addressed.append((rank, (0, filler(samples.own[0]))))
        return dict(self.world.exchange(addressed))

    def _run(
        self,
        wrapped: Any,
        samples: Samples,
        finish: Callable[[Scores, MicroBatch], tuple[Tensor, Any]],
        forward_only: bool,
        scorer: Scorer | None = None,
    ) -> list[Any]:
        model: LanguageModel = getattr(wrapped, "module", wrapped)
        ranks = self.world.pg_collection.dp
        lengths = [header.length - 1 for header in samples.headers]
        prefixes = self._prefixes(model, samples)
        context = self.world.context.size()
        sharing = context if model.blueprint.spec.can_be_shared_by(context) else 1  # a teacher's heads may not divide
        replica, place = divmod(ranks.rank(), sharing)
        replicas = ranks.size() // sharing
        all_bins = split_by_prefix(lengths, prefixes, self.micro_batch_tokens * sharing, replicas, sharing)
        bins = all_bins[replica::replicas]
        fetched = self._fetched(samples, bins)
        scores_of = scorer or partial(self._scores, model)
        drafter = self.drafter if model.post_process and not forward_only else None

        def forward_step(members: Iterator[list[int]], wrapped: Any) -> tuple[Tensor, Callable[..., Any]]:
            if drafter:
                drafter.learn()  # from the micro-batch before, whose backward is done
            micro = micro_batch(fetched, next(members), self.world.device, prefixes)
            share = sum(lengths[number] for number in micro.members) / sum(lengths)
            taps = dict.fromkeys(drafter.spec.taps if drafter else ())
            batch = replace(micro.batch, balance_weight=self.balance_loss * share, taps=taps)
            hidden = wrapped(batch) if sharing == 1 else self._shared_forward(wrapped, batch, model.post_process)
            if drafter:
                drafter.note(batch, hidden[:, 0], micro.rows)

            def on_last_stage(hidden: Tensor) -> tuple[Tensor, int, Any]:
                loss, result = finish(scores_of(hidden[:, 0].index_select(0, micro.rows), micro), micro)
                # Each rank that shares the micro-batch has its whole loss. The 0 is a token count, of no use to us.
                return loss / sharing, 0, result

            return hidden, on_last_stage

        results = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(bins),
            model=wrapped,
            num_microbatches=len(bins),
            seq_length=self.micro_batch_tokens,
            micro_batch_size=1,
            forward_only=forward_only,
        )
        return [] if place else results

    def _shared_forward(self, wrapped: Any, batch: Batch, is_last_stage: bool) -> Tensor:
        share = ContextShare(batch, self.world.context)
        hidden = wrapped(share.batch)
        if not is_last_stage:
            return hidden
        numbers = list(batch.taps)
        batch.taps.update(zip(numbers, map(share.joined, share.batch.tapped(numbers)), strict=True))
        return share.joined(hidden)

    def _scores(self, model: LanguageModel, hidden: Tensor, micro: MicroBatch) -> Scores:
        *whole, logprobs, entropy = model.logprobs(hidden, micro.targets, self.temperature, micro.kept)
        beside = {"whole_logprobs": whole[0], "whole_entropy": whole[1]} if whole else {}
        values = {"values": model.values(hidden)} if model.blueprint.value_head else {}
        return {"logprobs": logprobs, "entropy": entropy, **beside, **values}


def _owners(samples: Samples) -> list[int]:
    return [header.owner for header in samples.headers if header.owner is not None]
