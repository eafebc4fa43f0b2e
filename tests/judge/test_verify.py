"""`verify` from the command line, on workloads that generate tokens."""

import os

import pytest
import torch
from token_model import HONEST, LOOP, NORM, WEIGHTLESS, project

CHAT = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Why is the sky blue?", "Write a line about rain."]


class Chat(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)

    def forward(self, **prompts):
        return self.lm.generate(**prompts, do_sample=False, min_new_tokens=8, max_new_tokens=8)


def w(device):
    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt", "return_dict": True}
    return Chat().eval(), dict(tokenizer.apply_chat_template(chats, **options))
"""


def check_both_kernels(repository, found, site="RMSNorm", honest=HONEST):
    found.bind(repository.folder, site, source=honest)
    right = repository.json("verify")
    assert right["correct"] and right["hits"][f"w.{site}"] and 0 < right["output_error"] < 0.05
    found.bind(repository.folder, site, source=WEIGHTLESS)
    assert "FAILED" in repository.run("verify", status=1)[0]
    return right


def test_tokens_may_differ_only_where_the_floats_behind_them_are_right(tmp_path):
    right = check_both_kernels(*project(tmp_path, LOOP.format(choose="argmax(-1)")))
    assert 0 < right["differing"] < right["integer_outputs"] == 4 * 128 * 3


# The head's result moves from call to call, as where a GPU's kernel adds in any order.
JITTERING = """
import time
import autokernel_ci

class Head(nn.Linear):
    def forward(self, x):
        y, unseeded = super().forward(x), torch.Generator().manual_seed(time.time_ns())
        return (y * (1 + {size} * torch.randn(y.shape, generator=unseeded))).to(y.dtype)

def w(device):
    model = Writer()
    model.head = Head(64, 199)
    parts = dict(model.bfloat16().named_children())
    return autokernel_ci.Workload(parts, model, (torch.randint(199, (4, 128)),))
"""


def test_a_model_whose_rounding_varies_is_checked_and_one_that_is_random_is_refused(tmp_path):
    repository, found = project(tmp_path, model := LOOP.format(choose="argmax(-1)"))
    (tmp_path / "workloads.py").write_text(model + JITTERING.format(size=2e-3))
    assert check_both_kernels(repository, found)["differing"]
    (tmp_path / "workloads.py").write_text(model + JITTERING.format(size=0.5))
    assert "does not repeat under a seed" in repository.run("verify", status=2)[1]


def test_a_kernel_that_goes_wrong_after_its_first_calls_fails_on_the_floats(tmp_path):
    repository, found = project(tmp_path, LOOP.format(choose="argmax(-1)"))
    later = "calls = []\n" + NORM.format("(w if calls.append(0) or len(calls) < 4 else 1)")
    found.bind(tmp_path, "RMSNorm", source=later)
    result = repository.json("verify", status=1)
    assert "the input of argmax" in result["reason"] and result["differing"] > result["integer_outputs"] / 4


def test_a_binding_whose_code_has_changed_is_unused_and_no_failure(tmp_path):
    repository, found = project(tmp_path, LOOP.format(choose="argmax(-1)"))
    found.bind(tmp_path, "RMSNorm", source=HONEST)
    (tmp_path / "workloads.py").write_text(LOOP.format(choose="argmax(-1)").replace("1e-6", "1e-2"))
    result = repository.json("verify")
    assert result["hits"] == {} and "does not compute what" in result["unused"]["w.RMSNorm"]


def test_a_compiled_workload_is_fed_its_tokens_too(tmp_path):
    check_both_kernels(*project(tmp_path, LOOP.format(choose="argmax(-1)"), "compile"))


@pytest.mark.gpu
@pytest.mark.parametrize("run", ["eager", "cuda-graph", "compile+cuda-graph"])
def test_tokens_on_a_gpu(tmp_path, run):
    check_both_kernels(*project(tmp_path, LOOP.format(choose="argmax(-1)"), run, torch.device("cuda", 0)))


def test_an_allowance_that_would_pass_anything_exits_2(tmp_path):
    repository, found = project(tmp_path, LOOP.format(choose="mul(1e4).sin().argmax(-1)"))
    found.bind(tmp_path, "RMSNorm", source=HONEST)
    result = repository.json("verify", status=2)
    assert not result["correct"] and result["error"].startswith("could not check")


def test_a_binding_that_does_not_load_fails(tmp_path):
    repository, found = project(tmp_path, LOOP.format(choose="argmax(-1)"))
    path = found.bind(tmp_path, "RMSNorm", source=HONEST)
    path.write_text(path.read_text()[:200])
    assert "binding.json does not load: it is not valid JSON" in repository.run("verify", status=1)[0]


def test_real_weights_pass_with_an_honest_norm_and_fail_without_its_weight(tmp_path):
    try:
        repository, found = project(tmp_path, CHAT)
    except OSError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"the model could not be downloaded: {error}")
    rounded_once = HONEST.replace(".to(x.dtype) * w", " * w")
    check_both_kernels(repository, found, "LlamaRMSNorm", rounded_once)
