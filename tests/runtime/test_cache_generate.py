"""A kernel at a stock Llama's attention or decoder layer, in `generate`."""

import copy

import pytest
import torch
from binding_helpers import profiled
from torch import nn

from autokernel_ci import apply, explain, hits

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
    profiled(stock, (ids,)).bind(root, name, source=FORWARDS)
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
