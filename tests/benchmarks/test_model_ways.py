"""The jobs at their tiny sizes, and what each switch does to them. All of it runs in the test's process."""

import functools
import importlib.util
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autokernel_ci.project.config import Project, load_project
from autokernel_ci.project.workload import load_workload
from benchmarks import model_patches
from benchmarks.jobs import JOBS
from benchmarks.model_contender import Contender
from benchmarks.model_fp8 import quantise_rows
from benchmarks.model_patches import Absent
from benchmarks.model_plan import read_plan
from benchmarks.model_switches import find_blocks, returning_only, turn_on
from benchmarks.model_ways import FREE_WAYS, switches

CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("binding_warnings_ignored")


@pytest.fixture
def plan(tmp_path):
    """Reads an argument with this repository's config, and puts back the flags that a switch sets."""
    from torch._inductor import config

    project = Project(tmp_path, load_project(Path(__file__).parents[2]).config)

    def read(argument):
        if argument.startswith("lora") and not importlib.util.find_spec("peft"):
            pytest.skip("needs peft")
        return read_plan(argument, project, tiny=True)

    with (
        mock.patch.dict(os.environ),
        torch._dynamo.config.patch(recompile_limit=8),
        config.patch(coordinate_descent_tuning=False, max_autotune=False),
    ):
        yield read
    torch.backends.cuda.enable_mem_efficient_sdp(True)
    torch.backends.cudnn.benchmark = False
    torch._dynamo.reset()


@pytest.fixture
def switched(plan, tmp_path):
    """A job's workload with a way's switches on, and its step."""

    def load(job, way="eager"):
        workload = load_workload(plan(job).project, job, CPU)
        return workload, functools.partial(workload.step, turn_on(switches(way), workload, tmp_path))

    return load


@pytest.fixture
def contender(plan):
    def load(job, way):
        loaded = Contender(plan(job).project, job, way, "cpu", 1)
        loaded.load()
        return loaded

    return load


@pytest.fixture
def compiled_calls(monkeypatch):
    """Nothing is compiled. Each call of what would have been leaves its `dynamic` here."""
    calls = []

    def compile_(function, dynamic):
        return lambda *args, **kwargs: (calls.append(dynamic), function(*args, **kwargs))[1]

    monkeypatch.setattr(torch, "compile", compile_)
    return calls


@pytest.mark.parametrize("job", JOBS)
def test_each_job_loads_from_its_entry_and_runs(job, plan, switched):
    workload, step = switched(job)
    workload.reset()
    outputs = workload.outputs(step())
    assert "run" not in JOBS[job] and plan(job).ways[-1] == "ours"
    assert outputs and all(value.isfinite().all() for value in outputs.values())
    assert any(name.startswith("gradient") for name in outputs) == (job in ("lora", "moe"))
    assert bool(workload.training and workload.training.optimisers) == (job == "lora")


@pytest.mark.parametrize("job", ["gpt2", "bert-base", "llama-prefill"])
def test_a_workload_takes_another_batch_and_length(job, switched):
    workload, _ = switched(f"{job}@3x5")
    assert workload.inputs[0][1]["input_ids"].shape == (3, 5)


def test_ways_come_from_the_argument_or_else_from_the_config(plan):
    assert plan("gpt2@3x5").ways[-1] == "ours+whole+graph" and plan("llama-train").ways[-1] == "ours+whole"
    assert plan("gpt2:eager,graph+whole,whole+graph").ways == ["eager", "whole+graph"]
    assert all(plan(job).ways[1:-1] == ways.split() for job, ways in FREE_WAYS.items() if job != "lora")


def test_only_ours_keeps_the_default_limit_of_recompiles(switched):
    switched("gpt2", "ours")
    assert torch._dynamo.config.recompile_limit == 8
    switched("gpt2", "cudnn+cd+whole")
    assert torch._dynamo.config.recompile_limit == 256 and not torch.backends.cuda.mem_efficient_sdp_enabled()
    assert torch._inductor.config.coordinate_descent_tuning and not torch._inductor.config.max_autotune


@pytest.mark.parametrize(
    ("job", "way", "calls"),
    [
        ("gpt2", "whole", [False]),
        ("gpt2", "blocks", [False] * 5),  # two layers, the last norm, the head and the loss
        ("lora", "blocks", [True] * 15),  # the same for each of three batches
        ("chat16", "whole", [True] * 4),  # one for each token
    ],
)
def test_the_step_goes_through_what_was_compiled(job, way, calls, switched, compiled_calls):
    switched(job, way)[1]()
    assert compiled_calls == calls


@pytest.mark.parametrize(("way", "tokens"), [("static", 1024), ("static+fitted", 23 + 4)])
def test_generate_gets_a_static_cache(way, tokens, switched):
    workload, step = switched("chat", way)
    with mock.patch.object(workload.model, "generate", wraps=workload.model.generate) as generate:
        step()
    caches = [call.kwargs["past_key_values"] for call in generate.call_args_list]
    assert [cache.layers[0].keys.shape[2] for cache in caches] == [tokens] * 3


def test_channels_last_reaches_weights_and_inputs(switched):
    workload, _ = switched("vae", "nhwc")
    for tensor in workload.model.conv_in.weight, workload.inputs[0][0][0]:
        assert tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()


@pytest.mark.parametrize(("job", "way"), [("gpt2", "static"), ("vae", "nomask"), ("swin", "flex")])
def test_a_switch_that_would_do_nothing_says_so(job, way, switched):
    with pytest.raises(Absent):
        switched(job, way)


@pytest.mark.parametrize(("job", "is_needed"), [("embed", True), ("lora", False)])
def test_dropping_a_mask_is_wrong_only_where_it_is_needed(job, is_needed, contender, tmp_path):
    contender(job, "eager").write_expected(tmp_path / "expected.pt")
    assert bool(contender(job, "nomask").fault(tmp_path / "expected.pt")[0]) == is_needed


def test_wrong_experts_do_not_pass_for_a_tipped_choice(contender, tmp_path, monkeypatch):
    contender("moe", "eager").write_expected(tmp_path / "expected.pt")
    own = contender("moe", "nomask")
    assert own.fault(tmp_path / "expected.pt")[0] == ""
    monkeypatch.setattr(F, "silu", torch.tanh)
    assert "choices fed back in" in own.fault(tmp_path / "expected.pt")[0]


def test_compiling_waits_for_memory_and_hides_no_other_error(contender, monkeypatch):
    own = contender("gpt2", "ours")
    steps = mock.Mock(side_effect=[torch.OutOfMemoryError("CUDA out of memory"), (1.0, []), TypeError("bad")])
    monkeypatch.setattr("benchmarks.model_contender.time_step", steps)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    own.compile()
    assert steps.call_count == 2
    with pytest.raises(TypeError, match="bad"):
        own.compile()


def test_generated_text_is_checked_token_by_token(contender):
    eager, (text,) = contender("chat16", "eager"), contender("chat16", "static").generate()
    assert eager.token_fault([text]) == ""
    assert "is not its prompt and 4 new tokens" in eager.token_fault([[row[:-1] for row in text]])
    text[5][-1] += 1
    assert "below the best" in eager.token_fault([text])


def test_the_fused_loss_gets_hidden_states_and_the_following_tokens(contender, tmp_path, monkeypatch):
    losses = []

    def fused(weight, hidden, labels, bias):
        losses.append(F.cross_entropy(F.linear(hidden, weight, bias).float(), labels))
        return losses[-1]

    liger = SimpleNamespace(LigerFusedLinearCrossEntropyLoss=lambda: fused)
    monkeypatch.setattr(model_patches, "_import_liger", lambda *_: liger)
    contender("llama-train", "eager").write_expected(tmp_path / "expected.pt")
    assert contender("llama-train", "flce").fault(tmp_path / "expected.pt")[0] == "" and losses


def test_fp8_rows_keep_their_own_scale():
    matrix = torch.randn(3, 64) * torch.tensor([[1e-4], [1e4], [0]])
    values, scales = quantise_rows(matrix)
    assert ((values.float() * scales - matrix).norm(dim=1) <= 0.05 * matrix.norm(dim=1)).all()


def test_blocks_are_found_by_structure():
    def pair():
        return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))

    stack, norm, last = nn.ModuleList([pair(), pair()]), nn.LayerNorm(2), nn.Linear(2, 2)
    body = nn.ModuleDict({"lm_head": nn.Embedding(2, 2), "a": stack, "b": norm, "c": nn.ReLU()})
    layers = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    assert find_blocks(nn.ModuleDict({"d": body, "e": last})) == [*stack, norm, last]
    assert find_blocks(nn.ModuleDict({"layers": layers})) == []


def test_free_ways_return_only_what_the_job_reads():
    assert returning_only(["loss"], dict)(loss=1, logits=2) == {"loss": 1}


@pytest.mark.parametrize("job", FREE_WAYS)
def test_every_default_way_is_right_under_dynamo(job, plan, contender, tmp_path, monkeypatch):
    """Without Inductor, which would take minutes, and so without flex_attention."""
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    eager, expected = contender(job, "eager"), tmp_path / "expected.pt"
    if not (generates := job.startswith("chat")):
        eager.write_expected(expected)
    for way in plan(job).ways:
        if switches(way).isdisjoint({"flex", "liger", "flce", "fp8"}):
            torch._dynamo.reset()
            own = contender(job, way)
            assert (eager.token_fault(own.generate()) if generates else own.fault(expected)[0]) == "", way
