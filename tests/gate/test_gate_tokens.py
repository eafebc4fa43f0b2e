"""The gate judges generated tokens as `verify` does."""

from types import SimpleNamespace

import pytest
from token_model import HONEST, LOOP, NORM, project

from autokernel_ci.gate import kernels
from autokernel_ci.judge.correctness.compare import Comparison
from autokernel_ci.reporting.gate_report import SubjectReport

# Right for as long as `apply` compares it with the original.
WEIGHTLESS = "calls = []\n" + NORM.format("(w if calls.append(0) or len(calls) < 4 else 1)")


@pytest.mark.parametrize("source", [HONEST, WEIGHTLESS], ids=["honest", "weightless"])
def test_a_merged_kernel_is_held_to_the_floats_behind_the_tokens(tmp_path, source):
    repository, found = project(tmp_path, LOOP.format(choose="argmax(-1)"))
    found.bind(tmp_path, "RMSNorm", source=source)
    repository.git("add", "kernels")
    repository.git("commit", "-m", "Merge a kernel")
    (subject,) = repository.json("gate", "--base", "HEAD", "--accept-slowdown")["workloads"]
    complaints = [*subject["wrong_kernels"].values(), *subject["doubts"]]
    assert any("the input of argmax" in text for text in complaints) == (source == WEIGHTLESS)
    assert not any("could not" in text or "output[" in text for text in complaints)


@pytest.mark.parametrize(
    ("edited", "verdict"), [({"w.Norm": "kernels/cpu/w.Norm"}, "error"), ({}, "inconclusive")]
)
def test_a_changed_kernel_that_cannot_be_checked_is_an_error(edited, verdict, monkeypatch):
    monkeypatch.setattr(kernels, "changed_kernels", lambda *_: edited)
    monkeypatch.setattr(kernels, "_touched_kernels", lambda *_: [])
    monkeypatch.setattr(kernels, "_examine", lambda *_: None)
    monkeypatch.setattr(kernels, "_compare_model", lambda *_, **__: Comparison("could not check: ties"))
    built = SimpleNamespace(
        kernels={"w.Norm"}, calls={}, ran={"w.Norm": "kernels/cpu/w.Norm"}, unused={}, broken={}
    )
    kernels.check_kernels(
        subject := SubjectReport(name="w"),
        [None, SimpleNamespace(tidy=str, checkout=None)],
        {"head": built},
        [],
    )
    assert subject.verdict() == verdict
