import json
import re
from importlib.metadata import version

import numpy as np
import pytest
import torch

from headrace.cli import checks, kernel_check
from headrace.cli.random_model import VOCAB
from headrace.formats.blocks import BLOCK_TYPES
from headrace.kernels import build, library
from headrace.kernels.experts.cpu import NativeExperts
from headrace.kernels.experts.gpu import CardExperts, DecodeExperts

pytestmark = pytest.mark.xdist_group("doctor")

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
LIMITS = {"CPU kernels": checks.CPU_LIMIT} | {
    f"kernels {i}": checks.CARD_LIMIT for i in range(torch.cuda.device_count())
}


@pytest.fixture(scope="module")
def check():
    return kernel_check.KernelCheck()


@pytest.fixture
def doctor(headrace, check, monkeypatch):
    """Runs the command on the module's one model, and gives its findings by subject."""
    monkeypatch.setattr(kernel_check, "KernelCheck", lambda: check)

    def findings(status=0):
        listed = json.loads(headrace("doctor", "--json", "--pin", "256M", status=status).stdout)
        assert all(finding.keys() == {"level", "subject", "detail", "advice"} for finding in listed)
        return {finding["subject"]: finding for finding in listed}

    return findings


def measured(finding):
    return [float(figure) for figure in re.findall(r"(?:prompt|decode) ([\d.e+-]+)", finding["detail"])]


def test_this_machine_has_no_fault(doctor):
    findings = doctor()
    assert {"system", "torch", "driver", "triton", "C compiler"} <= findings.keys()
    assert findings["headrace"]["detail"].startswith(version("headrace"))
    assert f"gguf {version('gguf')}" in findings["headrace"]["detail"]
    for subject, limit in LIMITS.items():
        print(subject, findings[subject]["detail"])
        prompt, decode = measured(findings[subject])
        assert 0 < prompt < limit / 3 and 0 < decode < limit / 3


@pytest.mark.parametrize("device", DEVICES)
def test_a_dropped_expert_is_a_fault_on_both_paths(doctor, monkeypatch, device):
    experts, subject = (NativeExperts, "CPU kernels") if device == "cpu" else (CardExperts, "kernels 0")
    route, fetch_and_multiply = experts.route, DecodeExperts.fetch_and_multiply

    def without_the_last(self, logits, out):
        route(self, logits, out)
        (self._library if device == "cpu" else self.launcher).call(out.weights[:, -1].zero_)

    def step_without_the_last(self, x, routing, *args):
        """A card's decode step routes in its look-up."""
        fetch_and_multiply(self, x, routing, *args)
        self.launcher.call(routing.weights[:, -1].zero_)

    monkeypatch.setattr(experts, "route", without_the_last)
    monkeypatch.setattr(DecodeExperts, "fetch_and_multiply", step_without_the_last)
    findings = doctor(status=1)
    print(subject, findings[subject]["detail"])
    assert findings[subject]["level"] == "fault" and min(measured(findings[subject])) > 5 * LIMITS[subject]


def test_one_wrong_block_decoder_is_a_fault(doctor, monkeypatch):
    """The C kernels are built with two of IQ4_NL's sixteen levels exchanged."""
    header = build.types_header()
    wrong = header.replace("IQ4_NL_LEVELS[] = {-127, -104,", "IQ4_NL_LEVELS[] = {-104, -127,")
    assert wrong != header
    monkeypatch.setattr(build, "types_header", lambda: wrong)
    library.best_library.cache_clear()
    try:
        finding = doctor(status=1)["CPU kernels"]
    finally:
        library.best_library.cache_clear()
    print(finding["detail"])
    assert finding["level"] == "fault" and min(measured(finding)) > checks.CPU_LIMIT


def test_the_model_multiplies_by_every_quantized_type(check):
    used = {tensor.type for name, tensor in check.model.tensors.items() if "token_embd" not in name}
    assert used >= {block for block in BLOCK_TYPES.values() if block.values > 1}


@pytest.mark.parametrize(
    ("wrong", "is_fault"),
    [(slice(None, None, 3), False), (slice(256, None), True)],
    ids=["near-ties at every third position", "a fault in the second page"],
)
def test_the_measure(wrong, is_fault):
    reference, noise = np.random.default_rng(0).standard_normal((2, 288, VOCAB), np.float32)
    candidate = reference.copy()
    candidate[wrong] += noise[wrong]
    assert (kernel_check.divergence(reference, candidate) > checks.CPU_LIMIT) == is_fault


@pytest.mark.parametrize("divergences", [{"prompt": 1e-5, "decode": 0.1}, {"prompt": float("nan"), "decode": 1e-5}])
def test_one_bad_path_is_a_fault(divergences):
    assert checks.judge_kernels("kernels 0", divergences, checks.CARD_LIMIT).level == "fault"


@pytest.mark.parametrize(("free", "level"), [(1 << 30, "warning"), (8 << 30, "fault")])
def test_a_card_has_a_stricter_limit_and_is_not_checked_when_full(check, monkeypatch, free, level):
    monkeypatch.setattr(kernel_check, "KernelCheck", lambda: check)
    monkeypatch.setattr(check, "divergences", lambda device: {"prompt": 1e-3, "decode": 1e-6})
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 12 << 30))
    findings = checks._examine_kernels({"CPU kernels": "cpu", "kernels 0": "cuda:0"})
    assert [finding.level for finding in findings] == ["ok", level]


def test_a_check_that_raises_is_a_fault_and_the_others_still_run(headrace, monkeypatch):
    monkeypatch.delattr("triton.__version__")
    monkeypatch.setattr(kernel_check, "random_model", lambda: bytearray(1 << 62))
    report = headrace("doctor", "--pin", "256M", status=1).stdout
    assert "fault   triton      AttributeError" in report and checks.REINSTALL in report and "C compiler" in report
    assert "fault   CPU kernels MemoryError" in report


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("/home/ada/acme/.venv/libcudart.so.13: undefined symbol", ".../libcudart.so.13: undefined symbol"),
        ("Permission denied: '/mnt/c/Users/Ada King/.cache/headrace'", "Permission denied: '.../headrace'"),
        ("Permission denied: '/home/ada'", "Permission denied: '.../'"),
        (r"Error loading C:\Users\Ada O'Neil\acme\shm.dll", "Error loading .../shm.dll"),
        (r"Access is denied: 'C:\\Users\\Ada King'", "Access is denied: '.../'"),
        (r"cannot read \\nas\ada\m.gguf", "cannot read .../m.gguf"),
        ("3 GB/s and/or 4 GB/s", "3 GB/s and/or 4 GB/s"),
    ],
)
def test_a_report_names_no_folder(doctor, monkeypatch, message, shown):
    def failing():
        raise OSError(message)

    monkeypatch.setattr(kernel_check, "KernelCheck", failing)
    assert doctor(status=1)["CPU kernels"]["detail"] == f"OSError: {shown}"


@pytest.mark.parametrize(
    ("torch_cuda", "advice"),
    [(None, "for the CPU only"), ("13.0", "Update the driver"), ("12.8", "CUDA_VISIBLE_DEVICES")],
)
def test_a_driver_that_torch_cannot_use(torch_cuda, advice):
    finding = checks.judge_driver("550.54", (12, 4), torch_cuda, usable=False)
    assert finding.level == "fault" and advice in finding.advice


@pytest.mark.parametrize("command", ["run", "serve", "plan", "bench"])
def test_a_card_that_torch_cannot_use_is_named_before_any_download(headrace, monkeypatch, tmp_path, command):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(checks, "_driver", lambda subject: checks.judge_driver("580.1", (13, 0), None, usable=False))
    line = command, tmp_path / "missing.gguf", *{"run": ("-p", "hi"), "serve": ("--port", 0)}.get(command, ())
    assert "whl/cu130" in headrace(*line, status=1).stderr
    assert "NVIDIA" not in headrace(*line, "--device", "cpu", status=1).stderr


@pytest.mark.parametrize(
    ("gb_s", "generation", "width", "advice"),
    [(25, 4, 16, ""), (6.5, 4, 4, "a slot"), (3.2, 1, 16, "generation"), (9, 4, 16, "far under")],
)
def test_links(gb_s, generation, width, advice):
    finding = checks.judge_link("link 0", gb_s, generation, width, 16)
    assert finding.level == ("warning" if advice else "ok") and advice in finding.advice
