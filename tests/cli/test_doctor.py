import json

import pytest

from headrace.cli import checks


def test_this_machine_has_no_fault(headrace):
    findings = json.loads(headrace("doctor", "--json", "--pin", "256M").stdout)
    assert {"system", "torch", "driver", "triton", "C compiler"} <= {finding["subject"] for finding in findings}


def test_a_check_that_raises_is_a_fault_and_the_others_still_run(headrace, monkeypatch):
    monkeypatch.delattr("triton.__version__")
    report = headrace("doctor", "--pin", "256M", status=1).stdout
    assert "fault   triton      AttributeError" in report and checks.REINSTALL in report and "C compiler" in report


@pytest.mark.parametrize(
    ("torch_cuda", "advice"),
    [(None, "for the CPU only"), ("13.0", "Update the driver"), ("12.8", "CUDA_VISIBLE_DEVICES")],
)
def test_a_driver_that_torch_cannot_use(torch_cuda, advice):
    finding = checks.judge_driver("550.54", (12, 4), torch_cuda, usable=False)
    assert finding.level == "fault" and advice in finding.advice


@pytest.mark.parametrize(
    ("gb_s", "generation", "width", "advice"),
    [(25, 4, 16, ""), (6.5, 4, 4, "a slot"), (3.2, 1, 16, "generation"), (9, 4, 16, "far under")],
)
def test_links(gb_s, generation, width, advice):
    finding = checks.judge_link("link 0", gb_s, generation, width, 16)
    assert finding.level == ("warning" if advice else "ok") and advice in finding.advice
