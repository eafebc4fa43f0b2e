"""A kernel at a stock Llama's attention or decoder layer, in `generate`."""

import copy

import pytest
import torch
from binding_helpers import profiled
from torch import nn

from autokernel_ci import apply, explain, hits
from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.problem import site_problem
from autokernel_ci.judge.site_judge import open_judge

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error::autokernel_ci.BindingWarning")
FORWARDS = "def kernel_fn(module, *args, **kwargs):\n    return module.forward(*args, **kwargs)\n"


class Chat(nn.Module):
    def __init__(self, **options):
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 50, "initializer_range": 0.3}
        heads = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
        self.llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads)).eval()
        self.options = {"do_sample": False, "pad_token_id": 0, "eos_token_id": None, **options}

    def forward(self, ids, tokens=4):
        return self.llama.generate(
            ids, attention_mask=(ids > 0).long(), max_new_tokens=tokens, **self.options
        )


def prompt(batch, length, padded):
    ids = torch.randint(1, 50, (batch, length), generator=torch.Generator().manual_seed(0))
    ids[0, :2] *= not padded
    return ids


def check(root, name, padded=False, **options):
    stock, ids = Chat(**options), prompt(2, 5, padded)
    found = profiled(stock, (ids,))
    assert "returns the cache" in found.site("LlamaModel").obstacle
    found.bind(root, name, source=FORWARDS)
    model = apply(copy.deepcopy(stock), root=root)
    calls = [(ids, 4)] if options else [(ids, 4), (prompt(3, 7, padded), 12)]
    with torch.no_grad():
        for call in calls:
            assert torch.equal(model(*call), stock(*call))
    steps = 3 if options else 4 + 12  # a static cache's prompt is always at position 0, so it has no case
    assert hits(model) == {f"w.{name}": 2 * steps}, explain(model)


def test_attention_gives_the_same_tokens_at_lengths_that_were_not_recorded(tmp_path):
    check(tmp_path, "LlamaAttention")


def test_a_decoder_layer_does_with_a_mask_that_grows(tmp_path):
    check(tmp_path, "LlamaDecoderLayer", padded=True)


def test_attention_does_with_a_static_cache(tmp_path):
    check(tmp_path, "LlamaAttention", cache_implementation="static")


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}], ids=["dynamic", "static"])
def test_the_judge_confirms_attention_and_rejects_one_that_runs_twice(options, tmp_path, few_rounds):
    found = profiled(Chat(**options), (prompt(2, 5, padded=True), 6))
    twice = FORWARDS.replace("return ", "out = ") + "    module.forward(*args, **kwargs)\n    return out\n"
    with open_judge(
        site_problem(found.site("LlamaAttention"), found.profile, found.workload), tmp_path
    ) as judge:
        right = judge.confirm(Candidate({"kernel.py": FORWARDS.encode()}), None)
        wrong = judge.judge(Candidate({"kernel.py": twice.encode()}))
    assert right.correctness == "PASS", right.reason
    assert wrong.correctness in ("FAIL", "CRASH")  # its second call may not fit the mask or the cache
