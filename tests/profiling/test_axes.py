"""Batch and length are found as ranges, whichever other sizes they happen to equal."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from binding_helpers import CPU, profiled, run, unsettle

import autokernel_ci
from autokernel_ci.profiling.axes import with_axes
from autokernel_ci.profiling.cases import describe_call
from autokernel_ci.profiling.recognise import recognise, through
from autokernel_ci.runtime.guard import Guard

NORMS = [f"Qwen3RMSNorm.{name}" for name in ("input_layernorm", "q_norm", "k_norm")]
SITES = [*NORMS, "Qwen3MLP", "apply_rotary_pos_emb", "scaled_dot_product_attention"]
ROTARY = """
import torch

def kernel_fn(x, cos, sin, interleaved, full_tables):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin
"""


def qwen3():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 16, "vocab_size": 50}
    config = hf.Qwen3Config(
        **sizes, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2, use_cache=False
    )
    return unsettle(hf.Qwen3ForCausalLM(config)).eval()


def tokens(batch, length, has_positions):
    positions = {"position_ids": torch.arange(length).repeat(batch, 1)} if has_positions else {}
    return {"input_ids": torch.randint(50, (batch, length))} | positions


@pytest.mark.parametrize(
    ("batch", "length", "has_positions"),
    [
        pytest.param(2, 24, False, id="batch is the key heads"),
        pytest.param(4, 4, True, id="both are the query heads"),
        pytest.param(1, 16, True, id="batch is 1, length is the width"),
        pytest.param(1, 1, False, id="both are 1"),
    ],
)
def test_kernels_run_at_other_sizes(tmp_path, batch, length, has_positions):
    model = qwen3()
    found = profiled(model, tokens(batch, length, has_positions))
    sites = SITES if length > 1 else SITES[:-1]  # for one token, the model asks for no causal mask
    for name in sites:
        found.bind(tmp_path, name, source=ROTARY if "rotary" in name else None)
    calls = [tokens(*shape, has_positions) for shape in [(3, 9), (1, 30), (batch, length)]]
    expected = [run(model, call) for call in calls]
    autokernel_ci.apply(model, root=tmp_path)
    torch.testing.assert_close([run(model, call) for call in calls], expected)
    each_step = {f"w.{name}": found.site(name).calls for name in sites}
    assert autokernel_ci.hits(model) == {site: count * len(calls) for site, count in each_step.items()}


def test_one_token_does_not_make_attention_causal():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    case = with_axes(attend, describe_call(torch.randn(3, 2, 4, 1, 8).unbind(), {}, None), CPU)
    family, adapter = recognise(attend, case, CPU)
    longer = torch.randn(3, 2, 4, 6, 8).unbind()
    torch.testing.assert_close(through(adapter, family.reference, None)(*longer), attend(*longer))


def accepted(function, recorded, *others):
    """For each of the other calls, whether it has a form that the recorded call stands for."""
    case = with_axes(function, describe_call(recorded, {}, None), CPU)
    guard = Guard("cpu", tuple(each.form() for each in [case, *case.alternatives]), {}, backward=True)
    return [guard.accepts(call, {}) for call in others]


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
@pytest.mark.parametrize(("batch", "length"), [(4, 4), (2, 2), (1, 8)])
def test_a_mask_follows_the_length_in_both_dimensions(batch, length, dtype):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    def call(batch, length, keys=None):
        k = torch.randn(batch, 2, keys or length, 8)
        return (
            torch.randn(batch, 4, length, 8),
            k,
            k,
            torch.ones(batch, 1, length, keys or length, dtype=dtype),
        )

    assert accepted(attend, call(batch, length), call(3, 9), call(3, 9, keys=10)) == [True, False]


def test_a_weight_keeps_its_size_when_the_batch_equals_it():
    weight, taller = (torch.nn.Parameter(torch.randn(rows, 16)) for rows in (8, 5))
    x = torch.randn(5, 16)
    assert accepted(F.linear, (torch.randn(8, 16), weight), (x, weight), (x, taller)) == [True, False]


def test_a_table_is_not_taken_for_broadcast_where_the_original_refuses_that():
    def join(x, table):
        return torch.cat((x.sum(1), table), -1)

    recorded, x = (torch.randn(1, 6, 8), torch.randn(1, 8)), torch.randn(3, 6, 8)
    assert accepted(join, recorded, (x, torch.randn(3, 8)), (x, torch.randn(1, 8))) == [True, False]
