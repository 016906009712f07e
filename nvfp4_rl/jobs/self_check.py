"""What `self_check: true` proves about a cluster, before and after a short run."""

import logging
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from nvfp4_rl.checkpoint.files import verify_weights
from nvfp4_rl.checkpoint.fingerprints import digest, fingerprint, fingerprint_of_each
from nvfp4_rl.checkpoint.megatron import load_megatron
from nvfp4_rl.checkpoint.saved import latest
from nvfp4_rl.config.fields import GIB
from nvfp4_rl.config.recipe import Recipe
from nvfp4_rl.distributed.world import World, bytes_outside_tensors
from nvfp4_rl.errors import UserError
from nvfp4_rl.jobs.memory import estimate_memory
from nvfp4_rl.model.batch import pack, to_device
from nvfp4_rl.model.language_model import LanguageModel
from nvfp4_rl.model.projection import QuantizedProjection
from nvfp4_rl.precision.plan import frozen_weights
from nvfp4_rl.quant import formats
from nvfp4_rl.report.run_log import read_records
from nvfp4_rl.rollout.samplers import ColocatedSamplers, Samplers
from nvfp4_rl.rollout.weight_updates import gather_weights
from nvfp4_rl.train.checkpoints import Checkpoints
from nvfp4_rl.train.micro_batches import Scores, Statistics
from nvfp4_rl.train.packing import MicroBatch
from nvfp4_rl.train.phases import memory_in_use
from nvfp4_rl.train.samples import Sample
from nvfp4_rl.train.trainer import Trainer

_TOLERANCE = 0.03  # of a parameter's gradient norm: several BF16 roundings
_ALL_TO_ALL_BYTES = {"cuda": 256 << 20, "cpu": 8 << 20}
_REPEATS = 3

logger = logging.getLogger(__name__)


@contextmanager
def self_check(recipe: Recipe, trainer: Trainer, samplers: Samplers, checkpoints: Checkpoints) -> Iterator[None]:
    """The run goes inside."""
    world = trainer.world
    time_all_to_all(world)
    check_gradients(trainer)
    at_start = fingerprint_of_each(trainer.model, world)
    if world.rank == 0:
        shutil.rmtree(checkpoints.parent, ignore_errors=True)  # of a check that was stopped
    yield
    if world.rank == 0:
        check_run(Path(recipe.output_dir))
    samplers.pause()
    check_weights(trainer, at_start, frozen_weights(recipe.model.freeze, trainer.model.blueprint.spec))
    if recipe.rollout.release_memory and isinstance(samplers, ColocatedSamplers):
        check_release(trainer, samplers)
    check_checkpoint(trainer, checkpoints)
    if world.device.type == "cuda":
        report_nccl_memory(world, estimate_memory(recipe, trainer.model.blueprint.spec).runtime)


def time_all_to_all(world: World) -> None:
    """NCCL takes sockets without a word where it finds no faster link, and only the speed shows it."""
    for name, group in (("expert ranks", world.pg_collection.ep), ("training ranks", dist.group.WORLD)):
        ranks = dist.get_world_size(group)
        if ranks == 1 or (name == "expert ranks" and ranks == world.size):
            continue
        sent = torch.zeros(ranks, _ALL_TO_ALL_BYTES[world.device.type] // ranks, dtype=torch.uint8, device=world.device)
        received = torch.empty_like(sent)
        seconds = []
        for _ in range(1 + _REPEATS):  # the first one connects
            start = time.perf_counter()
            dist.all_to_all_single(received, sent, group=group)
            received[0, 0].item()  # waits for it
            seconds.append(time.perf_counter() - start)
        speed = sent[1:].nbytes / max(world.gather([min(seconds)]))
        logger.info(f"Self-check: in an all-to-all among {ranks} {name}, each sends {speed / 1e9:.3g} GB/s.")


def report_nccl_memory(world: World, allowance: dict[str, float]) -> None:
    """Its buffers do not depend on the model's size. Call when all groups have been used, with the sampler released."""
    taken, context = max(
        world.gather([(bytes_outside_tensors(world.device) - world.context_bytes, world.context_bytes)])
    )
    finding = (
        f"Self-check: NCCL took {taken / GIB:.1f} GiB of a card, with the kernels that were loaded, and CUDA's context "
        f"{context / GIB:.1f}. For this layout `plan` allows {allowance['nccl'] / GIB:.1f} for NCCL and "
        f"{allowance['cuda'] / GIB:.1f} for the rest."
    )
    if (excess := taken + context - sum(allowance.values())) > 0:
        logger.warning(f"{finding} Leave {excess / GIB:.1f} GiB more to spare.")
    else:
        logger.info(finding)


def check_gradients(trainer: Trainer) -> None:
    """Compare the layout's reduced gradients with plain autograd on a whole replica, which must fit on one rank."""
    model = trainer.model
    world = trainer.world
    samples = _random_samples(trainer)
    trainer.forward_backward(samples, _likelihood, is_last=True)
    trainer.drop_gradient()  # it stays in the buffers, and enters no update

    replica = LanguageModel(model.blueprint, world.alone)
    whole = {weight.name: module.weight for weight, module in replica.named_weights()}
    for name, (values,) in gather_weights(model, model.blueprint.plan.unquantized()):
        whole[name].data.copy_(values)
    replica.refresh()
    replica.use_input_profiles(model.input_profiles)
    hidden = replica(pack([sample.tokens[:-1] for sample in samples], world.device))[:, 0]
    targets = to_device(np.concatenate([sample.tokens[1:] for sample in samples]), world.device)
    replica.logprobs(hidden, targets, trainer.runner.temperature)[0].sum().backward()

    squares = torch.zeros(len(whole), 2, device=world.device)
    experts = model.local_experts()
    for weight, parameter, span in trainer.gradient_shards():
        expected = (
            whole[weight.name].grad[experts.start : experts.stop] if weight.is_routed else whole[weight.name].grad
        )
        actual = parameter.main_grad.flatten()[span]
        expected = expected.flatten()[span].float()
        squares[list(whole).index(weight.name)] = torch.stack([(actual - expected).norm(), expected.norm()]).square()
    dist.all_reduce(squares)
    error, worst = (squares[:, 0] / squares[:, 1].clamp(min=1e-30)).sqrt().max(0)
    _report(
        bool(error <= _TOLERANCE),
        f"gradients are within {error:.2%} of one process's, at worst in {list(whole)[worst]}",
    )


def check_run(folder: Path) -> None:
    """A gap of 0 after an update that changed the weights shows that the update reached every sampler."""
    steps = read_records(folder / "metrics.jsonl")
    gaps = [step["logprob_gap_max"] for step in steps if step["logprob_gap_tokens"]]
    tokens = sum(step["logprob_gap_tokens"] for step in steps)
    too_few = "" if len(gaps) > 1 else ", and it takes two steps to show that an update arrives"
    _report(not too_few and not any(gaps), f"the largest gap in each step is {gaps}, over {tokens:,} tokens{too_few}")
    updates = sum(bool(step["grad_norm"] and step["lr"] and not step["skipped_updates"]) for step in steps)
    _report(updates == len(steps), f"{updates} of {len(steps)} steps made an update")


def check_weights(trainer: Trainer, at_start: dict[str, str], frozen: frozenset[str]) -> None:
    """Sampler and trainer share the packed bytes, so the gap would stay 0 if those were never renewed."""
    model, world = trainer.model, trainer.world
    now = fingerprint_of_each(model, world)
    weights = [choice.weight for name, choice in model.blueprint.plan.choices.items() if name not in frozen]
    matrices = [weight for weight in weights if len(weight.shape) > 1] or weights  # a norm may round back to 1
    unchanged = [weight.label for weight in matrices if now[weight.name] == at_start[weight.name]]
    experts = sum(weight.is_stacked for weight in matrices)
    if unchanged:
        _report(False, f"{len(unchanged)} of {len(matrices)} trained weights stayed the same, such as {unchanged[0]}")
    trainer.step(_random_samples(trainer), _likelihood)  # since `release_memory` has dropped the run's last bytes
    stale = world.gather([weight.label for weight, module in model.named_weights() if _is_stale(module)])
    if stale:
        _report(False, f"the packed bytes of {stale[0]} are not those of its weights")
    _report(True, f"all {len(matrices)} trained weights changed, {experts} of experts, and so did their packed bytes")


def check_release(trainer: Trainer, samplers: ColocatedSamplers) -> None:
    """The memory must really be freed. The gap has shown that it is right when it returns."""
    world = trainer.world
    if world.device.type == "cpu":
        return
    trainer.restore_gradients()
    gradient_bytes = trainer.gradient_bytes
    gradients_freed = _fall(torch.cuda.memory_allocated, trainer.release_gradients) >= gradient_bytes
    falls = []
    for _ in range(_REPEATS):  # another process on the card may take memory at the same moment
        samplers.update(trainer.model, version=0)
        falls.append(_fall(memory_in_use, samplers.pause))
    passed = all(world.gather([gradients_freed and max(falls) >= samplers.sampler.nbytes]))
    free = min(world.gather([torch.cuda.mem_get_info()[0]]))
    finding = f"the sampler's and the gradients' memory {'was' if passed else 'was not'} released"
    _report(passed, f"{finding}, and the fullest card has {free / GIB:.1f} GiB free")


def check_checkpoint(trainer: Trainer, checkpoints: Checkpoints) -> None:
    """Save, change everything by a further update, and resume."""
    world = trainer.world

    def state() -> tuple[str, list[str]]:
        return fingerprint(trainer.model, world), world.gather(list(map(digest, trainer.optimizer_tensors())))

    before = state()
    checkpoints.save()
    trainer.step(_random_samples(trainer), _likelihood)
    saved = latest(checkpoints.parent)
    assert saved
    verify_weights(saved.weights, world)
    load_megatron(trainer.model, saved.weights)
    checkpoints.restore(saved)
    passed = state() == before
    if world.rank == 0:
        shutil.rmtree(checkpoints.parent)
    _report(passed, f"a checkpoint {'gave' if passed else 'did not give'} back the weights and Adam's state exactly")


def _is_stale(module: object) -> bool:
    if not (isinstance(module, QuantizedProjection) and module.quantized):
        return False
    fresh = module.quantize_as(module.quantization.weights)
    return not all(map(torch.equal, formats.to_parts(fresh), formats.to_parts(module.quantized)))


def _fall(in_use: Callable[[], int], release: Callable[[], None]) -> int:
    dist.barrier()  # ranks may share a card
    before = in_use()
    release()
    fall = before - in_use()
    dist.barrier()
    return fall


def _random_samples(trainer: Trainer) -> list[Sample]:
    rng = np.random.default_rng(0)
    vocabulary = trainer.model.blueprint.spec.vocabulary
    lengths = rng.integers(2, 200, size=3 * trainer.world.size)
    return [Sample(rng.integers(vocabulary, size=length), np.arange(1, length)) for length in lengths]


def _likelihood(scores: Scores, _: MicroBatch) -> tuple[torch.Tensor, Statistics]:
    return scores["logprobs"].sum(), {}


def _report(passed: bool, finding: str) -> None:
    if not passed:
        raise UserError(f"self-check failed: {finding}.")
    logger.info(f"Self-check passed: {finding}.")
