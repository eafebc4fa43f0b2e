"""`apply` on whole models: each kind of site, and what users then do with the model."""

import copy
import functools
import gc
import inspect
import io
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import stock_models
import torch
import torch.nn.functional as F
from binding_helpers import CPU, MARK, plain, plain_llama, profiled, run, unsettle
from torch.testing import assert_close
from transformers.integrations import sdpa_attention
from transformers.loss import loss_utils
from transformers.models.llama import modeling_llama

from autokernel_ci import apply, hits, remove
from autokernel_ci.runtime import rebind
from autokernel_ci.runtime.fingerprint import fingerprint

pytestmark = pytest.mark.filterwarnings("error::autokernel_ci.BindingWarning")

FACTORIES = {"stock": stock_models.llama, "plain": plain_llama, "gemma": stock_models.gemma}
CALLS = {
    "stock": {
        "LlamaRMSNorm": 5,
        "LlamaMLP": 2,
        "apply_rotary_pos_emb": 2,
        "ForCausalLMLoss": 1,
        "scaled_dot_product_attention": 2,
    },
    "plain": {
        "RMSNorm": 5,
        "GatedMLP": 2,
        "rotary": 4,
        "cross_entropy": 1,
        "scaled_dot_product_attention": 2,
    },
    "gemma": {"GemmaRMSNorm": 5, "GemmaMLP": 2},
}
SITES = [(name, site) for name in ("stock", "plain") for site in CALLS[name]]
every_model = pytest.mark.parametrize("name", FACTORIES)


def build(name):
    model, inputs = FACTORIES[name](CPU)
    return unsettle(model), inputs


@functools.cache
def profile(name):
    return profiled(*build(name))


def bound(name, root):
    """A model with a kernel at each kind of site, an untouched twin, and inputs."""
    profile(name).bind(root, *CALLS[name])
    model, inputs = build(name)
    twin = copy.deepcopy(model)
    return apply(model, root=root), twin, inputs


def once(name):
    return {f"w.{site}": calls for site, calls in CALLS[name].items()}


def references():
    tables = [vars(plain), vars(modeling_llama), vars(sdpa_attention), vars(F), loss_utils.LOSS_MAPPING]
    return [{key: id(value) for key, value in table.items() if key[:2] != "__"} for table in tables]


@pytest.fixture(autouse=True)
def _no_kernels_left():
    yield
    rebind.uninstall_except(set())


@pytest.mark.parametrize(("name", "site"), SITES)
def test_a_kernel_takes_each_call_and_remove_undoes_everything(name, site, tmp_path):
    profile(name).bind(tmp_path, site)
    model, inputs = build(name)
    expected, classes, before = run(model, inputs), [type(m) for m in model.modules()], references()
    attributes = [set(vars(module)) for module in model.modules()]

    assert apply(model, root=tmp_path) is model
    assert_close(run(model, inputs), expected)
    assert hits(model) == {f"w.{site}": CALLS[name][site]}

    assert remove(model) is model
    assert [type(module) for module in model.modules()] == classes
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert references() == before
    assert hits(model) == {}
    assert_close(run(model, inputs), expected, rtol=0, atol=0)


@every_model
def test_a_second_model_is_untouched_and_applying_twice_is_applying_once(name, tmp_path):
    model, twin, inputs = bound(name, tmp_path)
    apply(model, root=tmp_path)
    assert_close(run(model, inputs), run(twin, inputs))
    run(*build(name))
    assert hits(model) == once(name)
    assert hits(twin) == {}


def test_removing_from_one_model_leaves_the_other_its_kernels(tmp_path):
    model, twin, inputs = bound("plain", tmp_path)
    remove(apply(twin, root=tmp_path))
    run(model, inputs)
    assert hits(model) == once("plain")


def test_remove_keeps_a_patch_that_another_library_made_meanwhile(tmp_path, monkeypatch):
    monkeypatch.setattr(plain, "rotary", plain.rotary)
    model, _, _ = bound("plain", tmp_path)
    plain.rotary = theirs = lambda x, cos, sin: x
    remove(model)
    assert plain.rotary is theirs


def test_another_thread_runs_the_original_while_a_bound_forward_is_under_way(tmp_path):
    model, twin, inputs = bound("plain", tmp_path)
    results = []

    def run_twin(*_):
        thread = threading.Thread(target=lambda: results.append(run(twin, inputs)))
        thread.start()
        thread.join()

    model.blocks[0].attention.q.register_forward_hook(run_twin)
    assert_close([run(model, inputs)], results)
    assert hits(model) == once("plain")


def test_an_exception_in_the_model_leaves_no_kernel_active(tmp_path):
    model, twin, inputs = bound("plain", tmp_path)
    with pytest.raises(IndexError):
        run(model, {"ids": inputs["ids"] + 50})
    run(twin, inputs)
    assert not any(hits(model).values())


@every_model
def test_the_model_looks_the_same(name, tmp_path):
    model, twin, _ = bound(name, tmp_path)
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert repr(model) == repr(twin)
    assert inspect.signature(model.forward) == inspect.signature(twin.forward)


@every_model
def test_fingerprints_are_the_same_after_apply(name, tmp_path):
    before = fingerprint(build(name)[0])
    model, twin, inputs = bound(name, tmp_path)
    run(model, inputs)
    assert fingerprint(model) == fingerprint(twin) == before


def test_a_profile_is_the_same_beside_an_applied_model(tmp_path):
    model, twin, inputs = bound("plain", tmp_path)
    again = profiled(twin, inputs).profile
    assert {s.id: s.target for s in again.sites} == {s.id: s.target for s in profile("plain").profile.sites}
    run(model, inputs)
    assert hits(model) == once("plain")


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@every_model
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_a_copy_runs_the_kernels_on_its_own_weights(name, clone, tmp_path):
    model, twin, inputs = bound(name, tmp_path)
    other, _ = build(name)
    copied = clone(model)
    copied.load_state_dict(other.state_dict())
    assert_close(run(copied, inputs), run(other, inputs))
    assert hits(copied) == once(name)
    assert_close(run(model, inputs), run(twin, inputs))


@pytest.mark.parametrize("assign", [False, True])
def test_new_weights_are_used(assign, tmp_path):
    model, _, inputs = bound("plain", tmp_path)
    other, _ = build("plain")
    model.load_state_dict(other.state_dict(), assign=assign)
    assert_close(run(model, inputs), run(other, inputs))
    assert hits(model) == once("plain")


def test_another_dtype_runs_the_original_and_the_kernels_return_with_the_first(tmp_path):
    model, twin, inputs = bound("plain", tmp_path)
    inputs = {"ids": inputs["ids"]}
    assert_close(run(model.to(torch.bfloat16), inputs), run(twin.to(torch.bfloat16), inputs), rtol=0, atol=0)
    assert not any(hits(model).values())
    assert_close(run(model.float(), inputs), run(twin.float(), inputs))
    assert hits(model)["w.RMSNorm"] == 5


def test_generate_with_a_cache(tmp_path):
    model, twin, inputs = bound("stock", tmp_path)
    options = {
        "max_new_tokens": 4,
        "min_new_tokens": 4,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    ours, theirs = (m.generate(inputs["input_ids"][:1, :7], **options) for m in (model, twin))
    assert_close(ours.logits, theirs.logits)
    assert [hits(model)[f"w.{site}"] for site in ("LlamaRMSNorm", "LlamaMLP", "apply_rotary_pos_emb")] == [
        20,
        8,
        8,
    ]


def test_padding_and_hidden_states(tmp_path):
    model, twin, inputs = bound("stock", tmp_path)
    mask = torch.ones_like(inputs["input_ids"])
    mask[0, :5] = 0
    with torch.no_grad():
        ours, theirs = (m(**inputs, attention_mask=mask, output_hidden_states=True) for m in (model, twin))
    assert_close((ours.loss, ours.hidden_states), (theirs.loss, theirs.hidden_states))
    assert hits(model)["w.scaled_dot_product_attention"] == 0


def test_save_pretrained_writes_a_stock_model(tmp_path):
    model, twin, inputs = bound("stock", tmp_path)
    model.save_pretrained(tmp_path / "saved")
    loaded = type(twin).from_pretrained(tmp_path / "saved")
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert_close(run(loaded, inputs), run(twin, inputs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_with_kernels_that_have_a_backward(reentrant, tmp_path):
    profile("stock").bind(tmp_path, *CALLS["stock"], backward=True)
    model, inputs = build("stock")
    twin = copy.deepcopy(model)
    for each in (apply(model, root=tmp_path), twin):
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
        each.train()(**inputs).loss.backward()
    assert_close([w.grad for w in model.parameters()], [w.grad for w in twin.parameters()])
    assert hits(model)["w.LlamaMLP"] >= 2


class Graphs:
    """A compiler backend that runs each graph as it is, and keeps it."""

    def __init__(self):
        torch._dynamo.reset()
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return graph.forward

    @property
    def kernel_calls(self):
        return [sum(node.target == MARK for node in graph.graph.nodes) for graph in self.graphs]


@pytest.mark.parametrize(("name", "kernel_calls"), [("stock", 14), ("plain", 14), ("gemma", 7)])
def test_fullgraph_compile_holds_every_kernel_and_compiles_once(name, kernel_calls, tmp_path):
    model, twin, inputs = bound(name, tmp_path)
    backend, expected = Graphs(), run(twin, inputs)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for _ in range(2):
        assert_close(run(compiled, inputs), expected)
        run(model, inputs)
    assert_close(run(torch.compile(twin, fullgraph=True, backend=backend), inputs), expected)

    # Compiled, transformers 5.17 gives attention a mask, and the kernel was not judged on such a call.
    attention = "w.scaled_dot_product_attention"
    masked = any(node.kwargs.get("attn_mask") is not None for node in backend.graphs[-1].graph.nodes)
    declined = {attention: once(name).get(attention, 0)} if masked else {}
    assert hits(model) == {site: 3 * calls - declined.get(site, 0) for site, calls in once(name).items()}
    assert backend.kernel_calls == [kernel_calls - sum(declined.values()), 0]


def test_a_compiled_model_follows_apply_remove_and_new_shapes(tmp_path):
    profile("plain").bind(tmp_path, *CALLS["plain"])
    model, inputs = plain_llama(layers=1)
    longer = {key: value.repeat(1, 2) for key, value in inputs.items()}
    backend, expected = Graphs(), run(model, longer)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    run(compiled, inputs)
    apply(compiled, root=tmp_path)
    assert_close(run(compiled, longer), expected)
    remove(compiled)
    assert_close(run(compiled, longer), expected)
    assert backend.kernel_calls == [0, 8, 0]


def test_a_kernel_that_was_not_seen_to_compile_stays_out_of_the_graph(tmp_path):
    profile("plain").bind(tmp_path, *CALLS["plain"], compiles=False)
    model, inputs = plain_llama(layers=1)
    backend = Graphs()
    run(torch.compile(apply(model, root=tmp_path), fullgraph=True, backend=backend), inputs)
    assert backend.kernel_calls == [0]


def in_a_fresh_process(code, *arguments):
    command = [sys.executable, "-P", "-c", code, *map(str, arguments)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), os.environ["PYTHONPATH"]])}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


def test_a_fresh_process_loads_a_saved_model_and_imports_no_tooling(tmp_path):
    model, twin, inputs = bound("plain", tmp_path)
    torch.save((model, inputs, run(twin, inputs)), tmp_path / "model.pt")
    code = """
import importlib.util, sys, torch
spec = importlib.util.spec_from_file_location("plain_llama", sys.argv[2])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
model, inputs, expected = torch.load(sys.argv[1] + "/model.pt", weights_only=False)
import autokernel_ci
assert "torch._dynamo" not in sys.modules
torch.set_grad_enabled(False)
assert torch.allclose(model(**inputs), expected)
loaded = autokernel_ci.hits(model)
autokernel_ci.apply(model, root=sys.argv[1])(**inputs)
assert autokernel_ci.hits(model) == loaded
heavy = {"pandas", "anthropic", "github", "pydantic", "optuna", "scipy"} & set(sys.modules)
assert not heavy, heavy
print(sorted(loaded.items()))
"""
    assert in_a_fresh_process(code, tmp_path, plain.__file__) == str(sorted(once("plain").items()))


def test_bindings_hold_without_the_kernels_package(tmp_path):
    model, _, _ = bound("stock", tmp_path)
    code = """
import inspect, sys
sys.modules["kernels"] = None
import autokernel_ci, stock_models, torch
from autokernel_ci.runtime.fingerprint import fingerprint
from transformers.models.llama import modeling_llama
assert inspect.isfunction(modeling_llama.apply_rotary_pos_emb)
model, inputs = stock_models.llama("cpu")
with torch.no_grad():
    autokernel_ci.apply(model, root=sys.argv[1])(**inputs)
print(fingerprint(model), sorted(autokernel_ci.hits(model).items()))
"""
    assert in_a_fresh_process(code, tmp_path) == f"{fingerprint(model)} {sorted(once('stock').items())}"


def test_a_dropped_model_holds_no_reference_rebound(tmp_path):
    before = references()
    bound("plain", tmp_path)
    gc.collect()
    remove(torch.nn.Identity())
    assert references() == before


@pytest.mark.gpu
def test_data_parallel_and_graph_capture(tmp_path):
    device = torch.device("cuda", 0)
    model, inputs = plain_llama(device)
    profiled(model, inputs, device=device).bind(tmp_path, "RMSNorm", "GatedMLP", "rotary")
    ids = inputs["ids"]
    expected = run(model, (ids,))
    apply(model, root=tmp_path)
    assert_close(run(torch.nn.DataParallel(model, [0, 0]), (ids,)), expected, rtol=1e-4, atol=1e-4)
    assert hits(model)["w.RMSNorm"] > 0

    run(model, (ids,))  # the warm-up
    graph, static, before = torch.cuda.CUDAGraph(), torch.zeros_like(ids), hits(model)
    with torch.cuda.graph(graph):
        result = run(model, (static,))
    static.copy_(ids)
    graph.replay()
    assert_close(result, expected, rtol=1e-4, atol=1e-4)
    assert hits(model)["w.rotary"] == before["w.rotary"] + 4
