from dataclasses import dataclass

import pytest
import torch

from nvfp4_rl.backends import probes
from nvfp4_rl.backends.gpu.chips import are_measured, kernels_for
from nvfp4_rl.backends.gpu.limits import is_checked_on_any_chip
from nvfp4_rl.backends.interface import Backend
from nvfp4_rl.backends.reference import Reference
from nvfp4_rl.backends.start_check import KernelFault, check_kernels
from nvfp4_rl.config.precision import Precision
from nvfp4_rl.errors import SettingError
from nvfp4_rl.families.registry import describe
from nvfp4_rl.precision.plan import resolve
from tests import forked
from tests.models import DEEPSEEK, FP8_MIXERS, GPT_OSS, LLAMA, MIXED, QWEN3, QWEN3_5_MOE

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def narrow_without_a_gpu(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(probes, "_COLUMNS", probes.TOKENS)


def check(backend, config=QWEN3, precision=MIXED):
    spec = describe(config)
    check_kernels(backend, probes.Probes(spec, resolve(precision, spec), backend.device).of_everything())


def with_a_fault(operation, change, exact=True):
    def faulty(self, *args, **kwargs):
        return change(getattr(Reference, operation)(self, *args, **kwargs))

    return dataclass(frozen=True)(type("Faulty", (Reference,), {operation: faulty}))(CPU, exact)


@pytest.mark.parametrize(
    ("config", "precision"),
    [
        (QWEN3, MIXED),
        (DEEPSEEK, Precision()),
        (LLAMA, Precision()),
        (QWEN3_5_MOE, MIXED),
        (GPT_OSS, MIXED),
        (QWEN3, FP8_MIXERS),
    ],
)
def test_sound_back_ends_pass(backend, config, precision):
    check(backend, config, precision)


def test_every_operation_is_probed():
    called = set()

    class Watched(Reference):
        def __getattribute__(self, name):
            called.add(name)
            return super().__getattribute__(name)

    for config in (QWEN3, DEEPSEEK, QWEN3_5_MOE, GPT_OSS):
        spec = describe(config)
        for probe in probes.Probes(spec, resolve(MIXED, spec), CPU).of_everything():
            probe.run(Watched(CPU, exact=False), 1 if probe.is_forward else probes.TOKENS)
    assert Backend.__abstractmethods__ | {"quantized_operand", "activated_operand"} <= called


@pytest.mark.parametrize(
    ("operation", "change", "message"),
    [
        ("rms_norm", lambda x: 1.05 * x, "rms_norm differs from the reference in a batch of 640"),
        ("rms_norm", lambda x: x * torch.nan if len(x) == 33 else x, "differs from the reference in a batch of 33"),
        ("input_gradient", lambda x: -x, "the backward of matmul differs"),
        ("gemm_operand", lambda x: x._replace(row_scale=2 * x.row_scale), "the nvfp4 GEMM differs"),
        ("attention", lambda x: x.view(7), "attention failed with RuntimeError: shape"),
    ],
)
def test_a_wrong_kernel_is_named(operation, change, message):
    with pytest.raises(KernelFault, match=rf"(?s)^on this GPU, .*{message}.* Set launch\.device=cpu\.$"):
        check(with_a_fault(operation, change))


def test_one_bit_that_depends_on_the_batch_stops_only_an_exact_job():
    def decoding_differs(out):
        if len(out) == 1:
            out.view(torch.int16)[0, 0, 0] ^= 1
        return out

    with pytest.raises(KernelFault, match=r"attention gives other bits in a batch of 1 .* Set rollout\.exact=false"):
        check(with_a_fault("attention", decoding_differs))
    check(with_a_fault("attention", decoding_differs, exact=False))


def test_a_wrong_fp4_gemm_points_to_the_portable_one(monkeypatch):
    backend = with_a_fault("gemm_operand", lambda x: x._replace(values=-x.values))
    monkeypatch.setattr(type(backend), "packs_operands", True)
    with pytest.raises(KernelFault, match=r"the nvfp4 GEMM differs .* Set launch\.kernels=portable\.$"):
        check(backend)


def break_an_untried_chip():
    Reference.needs_start_check = True
    Reference.swiglu_gradient = lambda *_: 1 / 0


def test_a_job_stops_before_its_first_step(tmp_path):
    result = forked.train(tmp_path, before=break_an_untried_chip, check=False)
    assert result.returncode == 2
    assert "launch.kernels: on this GPU, the backward of swiglu failed with ZeroDivisionError" in result.stdout
    assert not list(tmp_path.glob("*.jsonl"))


@pytest.mark.parametrize(("major", "own"), [(8, "portable"), (9, "hopper"), (10, "blackwell"), (12, "blackwell")])
def test_each_chip_has_its_kernels_and_can_take_the_portable_ones(major, own):
    assert (kernels_for(major), kernels_for(major, "portable")) == (own, "portable")


@pytest.mark.parametrize(
    ("major", "choice", "key"), [(7, "auto", "device"), (10, "hopper", "kernels"), (8, "blackwell", "kernels")]
)
def test_kernels_that_a_chip_cannot_run_are_refused(major, choice, key):
    with pytest.raises(SettingError, match=rf"^launch\.{key}: .*compute capability"):
        kernels_for(major, choice)


def test_any_chip_is_checked_for_linear_attention_windows_sinks_and_fp8():
    configs = [QWEN3, DEEPSEEK, QWEN3_5_MOE, GPT_OSS, QWEN3 | {"use_sliding_window": True}]
    assert [is_checked_on_any_chip(describe(config), MIXED) for config in configs] == [False, False, True, True, True]
    assert is_checked_on_any_chip(describe(QWEN3), Precision(cache="fp8"))


def test_hopper_is_checked_with_any_libraries_but_the_measured_ones():
    assert are_measured("2.11.0+cu130", "3.6.0")
    others = [("2.16.0", "3.6.0"), ("2.11.0", "3.9.0"), ("2.11.0a0+eb65b36.nv26.3", "3.6.0+git1")]
    assert not any(are_measured(*versions) for versions in others)
