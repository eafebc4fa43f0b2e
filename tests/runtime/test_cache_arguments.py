"""Sites that take a cache of the user's own making."""

import contextlib
import copy
import json
import warnings
import weakref

import pytest
import torch
from binding_helpers import profiled
from cache_models import Appends, Decoder, Fills, Mixer, PerLayer, Scatters, kernel, state_of
from torch.testing import assert_close

from autokernel_ci import BindingWarning, apply, explain, hits

pytestmark = pytest.mark.filterwarnings("error::autokernel_ci.BindingWarning")
KINDS = [Appends, PerLayer, Fills, Scatters]
SITE = "w.Mixer"


def prompt(batch=2, length=3):
    return torch.randn(batch, length, 8, generator=torch.Generator().manual_seed(batch))


@pytest.fixture(scope="module")
def profile_of():
    found = {}
    return lambda kind: found.get(kind) or found.setdefault(kind, profiled(Decoder(kind), (prompt(),)))


@pytest.fixture
def bound(profile_of, tmp_path):
    def bind(kind, source=None):
        profile_of(kind).bind(tmp_path, "Mixer", source=source or kernel())
        stock = profile_of(kind).workload.model
        return apply(copy.deepcopy(stock), root=tmp_path), stock

    return bind


@torch.no_grad()
def assert_same(model, stock, x, steps=5):
    """Both the outputs, and all that the caches then hold."""
    ours, theirs = model.kind(len(x)), model.kind(len(x))
    assert_close(model.decode(x, ours, steps), stock.decode(x, theirs, steps))
    assert_close(state_of(ours), state_of(theirs))


@pytest.mark.parametrize("kind", KINDS)
def test_a_kernel_takes_the_calls_and_the_cache_is_updated_once(kind, bound):
    model, stock = bound(kind)
    assert_same(model, stock, prompt())
    # With a tensor for a position, sizes stay as recorded, and a prompt shows the judge only position 0.
    assert hits(model)[SITE] == 2 * (5 if kind is Scatters else 6), explain(model)
    if kind is not Scatters:
        assert_same(model, stock, prompt(3, 5), steps=12)
        assert hits(model)[SITE] == 2 * (6 + 13), explain(model)


def test_many_lengths_make_few_cases_that_hold_one_layer_s_entry():
    site = profiled(Decoder(Appends, steps=40), (prompt(),)).site("Mixer")
    assert sum(case.count for case in site.cases) == site.calls == 2 * 41
    assert sorted(case.tensors[1].shape[1] for case in site.cases if case.tensors[1:]) == [3, 7, 15, 31, 42]
    assert max(len(case.tensors) for case in site.cases) == 2
    assert "Appends" in json.dumps(site.cases[0].to_json())


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        (Appends, "forgets"),
        (Appends, "twice"),
        (Fills, "miscounts"),
        (Fills, "misplaces"),
        (Scatters, "twice"),
    ],
)
def test_the_first_call_s_comparison_sees_a_wrong_cache(kind, fault, bound):
    model, stock = bound(kind, kernel(fault))
    with pytest.warns(BindingWarning, match="differs"):
        assert_same(model, stock, prompt())
    assert hits(model)[SITE] == 0


def test_a_kernel_that_uses_another_layer_s_entry_never_reaches_the_user_s_cache(bound):
    model, stock = bound(Appends, kernel("first layer"))
    with pytest.warns(BindingWarning, match="another layer"):
        assert_same(model, stock, prompt())
    assert hits(model)[SITE] == 1


@pytest.mark.parametrize("kind", [Appends, Fills, Scatters])
@pytest.mark.parametrize("ending", ["raises", "declines"])
def test_a_kernel_that_gives_up_after_its_update_leaves_no_trace_of_it(kind, ending, bound, monkeypatch):
    model, stock = bound(kind, kernel(ending))
    assert_same(model, stock, prompt(), steps=1)
    monkeypatch.setattr(torch, "gives_up", True, raising=False)
    taken = hits(model)[SITE]
    with pytest.warns(BindingWarning, match="raised") if ending == "raises" else contextlib.nullcontext():
        assert_same(model, stock, prompt(), steps=1)
    assert hits(model)[SITE] == taken > 0
    assert ("raised" if ending == "raises" else "`supports` said no") in explain(model)


def test_another_class_or_a_patched_method_keeps_the_original(bound, monkeypatch):
    model, stock = bound(Appends)
    assert_same(model, stock, prompt(), steps=1)
    model.kind = PerLayer
    assert_same(model, stock, prompt(), steps=1)
    model.kind, update = Appends, Appends.update
    monkeypatch.setattr(Appends, "update", lambda self, new, layer: update(self, 2 * new, layer))
    assert_same(model, stock, prompt(), steps=1)
    assert hits(model)[SITE] == 4
    assert "computes something else" in explain(model)


@torch.no_grad()
def test_a_cache_that_shares_memory_with_an_input_keeps_the_original(bound):
    model, _ = bound(Fills)
    cache = Fills(2)
    model.layers[0](prompt(), cache)
    model.layers[0](cache.rows[0][:, :1], cache)
    assert hits(model)[SITE] == 1
    assert "shares memory" in explain(model)


@torch.no_grad()
def test_under_torch_compile_the_original_runs_and_explain_says_why(bound):
    model, stock = bound(Scatters)
    torch._dynamo.reset()
    ours, theirs = Scatters(2), Scatters(2)
    step = torch.compile(model.step, backend="eager", fullgraph=True)
    assert_close(step(prompt(length=1), ours), stock.step(prompt(length=1), theirs))
    assert_close(state_of(ours), state_of(theirs))
    assert hits(model)[SITE] == 0
    assert "runs only in eager" in explain(model)
    assert_same(model, stock, prompt(), steps=1)
    assert hits(model)[SITE] == 2


class Forgets(Appends):
    def update(self, new, layer):
        rows = super().update(new, layer)
        return rows * 0.5 if rows.shape[1] > 14 else rows


def test_a_branch_on_the_length_inside_a_bucket_keeps_the_original(bound):
    model, stock = bound(Forgets, kernel("appends itself"))
    assert_same(model, stock, prompt(), steps=13)
    assert hits(model)[SITE] == 2 * 12


class Peeks(Appends):
    def update(self, new, layer):
        return super().update(new, layer) + self.rows[0].sum()


class Locked(Appends):
    def __init__(self, batch):
        super().__init__(batch)
        self.seen = {0}


@pytest.mark.parametrize(
    ("kind", "config", "words"),
    [(Peeks, {}, "another layer"), (Locked, {}, "it holds a set"), (Appends, {"step": "train"}, "inference")],
)
def test_the_profile_says_why_a_cache_is_skipped(kind, config, words):
    assert words in profiled(Decoder(kind, steps=1), (prompt(),), **config).site("Mixer").obstacle


@pytest.mark.parametrize(
    ("keep", "knows"),
    [
        (lambda cache: cache, lambda cache, kept: cache is kept),
        (lambda cache: weakref.WeakSet([cache]), lambda cache, kept: cache in kept),
        (lambda cache: id(cache), lambda cache, kept: id(cache) == kept),
    ],
    ids=["attribute", "weak set", "id"],
)
@torch.no_grad()
def test_code_that_knows_a_cache_by_its_identity_runs_as_it_is(bound, monkeypatch, keep, knows):
    model, _ = bound(Appends)
    plain = Mixer.forward
    cache, other = Appends(2), Appends(2)
    expected = 2 * plain(model.layers[0], prompt(), other)
    model.layers[0].kept = keep(cache)

    def forward(self, x, cache):
        return 2 * plain(self, x, cache) if knows(cache, self.kept) else plain(self, x, cache)

    monkeypatch.setattr(Mixer, "forward", forward)
    with warnings.catch_warnings(action="ignore"):
        assert_close(model.layers[0](prompt(), cache), expected)
    assert not hits(model)[SITE] and "by its identity" in explain(model)
