"""Finding and reading bindings, and the one warning for those that cannot be used."""

import json
import pickle
import shutil

import pytest
from binding_helpers import PLAIN_LLAMA, import_file, plain_llama, profiled, run
from torch import nn
from torch.testing import assert_close

from autokernel_ci import BindingWarning, apply, hits
from autokernel_ci.runtime import rebind
from autokernel_ci.runtime.binding import read_binding

pytestmark = pytest.mark.filterwarnings("error::autokernel_ci.BindingWarning")


@pytest.fixture(scope="module")
def found():
    return profiled(*plain_llama())


@pytest.fixture(autouse=True)
def _no_kernels_left():
    yield
    rebind.uninstall_except(set())


def hits_of_one_call(source=None, **options):
    model, inputs = plain_llama(source=source) if source else plain_llama()
    run(apply(model, **options), inputs)
    return hits(model)


def the_warning(model, inputs, root):
    expected = run(model, inputs)
    with pytest.warns(BindingWarning) as caught:
        assert_close(run(apply(model, root=root), inputs), expected)
    (warning,) = caught
    assert warning.filename == __file__ or "runs at" in str(warning.message)
    return str(warning.message)


def edited_llama(folder, old="", new=""):
    text = PLAIN_LLAMA.read_text()
    assert old in text
    (folder / "edited.py").write_text(text.replace(old, new))
    return import_file(folder / "edited.py", "edited_llama")


def test_a_binding_is_compact_and_reads_back_the_same(found, tmp_path):
    for site in ("GatedMLP", "rotary", "scaled_dot_product_attention"):
        path = found.bind(tmp_path, site)
        text = path.read_text()
        assert read_binding(path).dumps() == text
        assert len(text.splitlines()) < 70
        assert max(map(len, text.splitlines())) <= 100


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows(encoding, found, tmp_path):
    path = found.bind(tmp_path, "RMSNorm")
    path.write_text(path.read_text(), encoding, newline="\r\n")
    kernel = path.with_name("kernel.py")
    kernel.write_text(kernel.read_text(), "utf-8-sig", newline="\r\n")
    assert hits_of_one_call(root=tmp_path) == {"w.RMSNorm": 5}


def test_forms_of_root(found, tmp_path, monkeypatch):
    found.bind(tmp_path / "fast", "RMSNorm")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for root in (tmp_path / "fast", str(tmp_path / "fast"), "fast", "fast/kernels/", "~/fast"):
        assert hits_of_one_call(root=root) == {"w.RMSNorm": 5}


@pytest.mark.parametrize("encoding", [None, "utf-8-sig", "utf-16"])
def test_the_default_root_is_above_the_working_directory(encoding, found, tmp_path, monkeypatch):
    found.bind(tmp_path / "fast" if encoding else tmp_path, "RMSNorm")
    if encoding:
        (tmp_path / "pyproject.toml").write_text('[tool.autokernel]\nroot = "fast"\n', encoding)
    (tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a" / "b")
    assert hits_of_one_call() == {"w.RMSNorm": 5}


def test_the_default_root_is_then_above_the_caller_and_never_outside_its_repository(
    found, tmp_path, monkeypatch
):
    found.bind(tmp_path, "GatedMLP")
    found.bind(tmp_path / "app", "RMSNorm")
    (tmp_path / "app" / "serve.py").write_text(
        "import autokernel_ci\nfast = lambda m: autokernel_ci.apply(m)\n"
    )
    (tmp_path / "other" / ".git").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "other")
    assert hits(import_file(tmp_path / "app" / "serve.py", "serve").fast(plain_llama()[0])) == {
        "w.RMSNorm": 0
    }


def test_no_bindings(tmp_path):
    assert f"no bindings under {tmp_path / 'absent'}" in the_warning(*plain_llama(), tmp_path / "absent")


def test_not_a_model():
    with pytest.raises(TypeError, match="this dict holds none"):
        apply({})


def test_bindings_of_other_models_give_no_warning(found, tmp_path):
    found.bind(tmp_path, "RMSNorm", "rotary")
    assert hits(apply(nn.Embedding(50, 4), root=tmp_path)) == {}
    # Another workload, whose model has the same classes.
    path = found.bind(tmp_path, "GatedMLP", traced=False)
    changes = setting("site", value="other.GatedMLP"), setting("target", "fingerprints", value=["0"])
    path.write_text(changes[0](changes[1](path.read_text())))
    assert hits_of_one_call(root=tmp_path) == {"w.RMSNorm": 5, "w.rotary": 4}


def test_a_wrapper_and_a_part_of_the_model_match(found, tmp_path):
    found.bind(tmp_path, "GatedMLP")
    model, _ = plain_llama()
    assert hits(apply(nn.ModuleDict({"module": model}), root=tmp_path)) == {"w.GatedMLP": 0}
    assert hits(apply(plain_llama()[0].blocks[0], root=tmp_path)) == {"w.GatedMLP": 0}


def test_another_device_warns_unless_this_one_has_the_site_too(found, tmp_path):
    path = found.bind(tmp_path, "RMSNorm")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"device": "nvidia-h100"}))
    path.parents[1].rename(tmp_path / "kernels" / "nvidia-h100")
    assert "it is for nvidia-h100, and the model is on cpu" in the_warning(*plain_llama(), tmp_path)
    found.bind(tmp_path, "RMSNorm")
    assert hits_of_one_call(root=tmp_path) == {"w.RMSNorm": 5}


@pytest.mark.parametrize(
    ("old", "new", "site"),
    [
        (".mean(-1, keepdim=True)", ".sum(-1, keepdim=True)", "RMSNorm"),
        ("eps: float = 1e-6", "eps: float = 1e-3", "RMSNorm"),
        ("F.silu(", "F.gelu(", "GatedMLP"),
        ("even * cos - odd", "even * cos + odd", "rotary"),
    ],
)
@pytest.mark.parametrize("traced", [True, False])
def test_changed_code_lets_go_of_its_binding_alone(traced, old, new, site, found, tmp_path):
    found.bind(tmp_path, "RMSNorm", "GatedMLP", "rotary", traced=traced)
    model, inputs = plain_llama(source=edited_llama(tmp_path, old, new))
    cause = "it does not compute what" if traced else f"the code, settings or sizes of {site} differ"
    assert f"w.{site}: {cause}" in the_warning(model, inputs, tmp_path)
    assert {name for name, count in hits(model).items() if count} == {
        "w.RMSNorm",
        "w.GatedMLP",
        "w.rotary",
    } - {f"w.{site}"}


def test_comments_layout_and_the_modules_name_do_not_matter(found, tmp_path):
    found.bind(tmp_path, "RMSNorm", "rotary", "cross_entropy")
    source = edited_llama(
        tmp_path, "wide = x.float()", '"""Words."""\n        wide = (\n x.float()  # more\n)'
    )
    assert hits_of_one_call(source, root=tmp_path) == {"w.RMSNorm": 5, "w.rotary": 4, "w.cross_entropy": 1}


def test_a_registry_in_the_models_file_is_found_under_another_module_name(tmp_path):
    old = "q, k = rotary(q, cos, sin), rotary(k, cos, sin)"
    text = PLAIN_LLAMA.read_text().replace(old, old.replace("rotary", 'ROTATIONS["pairs"]'))
    (tmp_path / "net.py").write_text(text + '\nROTATIONS = {"pairs": rotary}\n')
    profiled(*plain_llama(source=import_file(tmp_path / "net.py", "first_name"))).bind(tmp_path, "rotary")
    assert hits_of_one_call(import_file(tmp_path / "net.py", "second_name"), root=tmp_path) == {"w.rotary": 4}


def setting(*keys, value):
    def change(text):
        data = holder = json.loads(text)
        for key in keys[:-1]:
            holder = holder[key]
        holder[keys[-1]] = value
        return json.dumps(data)

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (setting("version", value=5), "format 5; upgrade autokernel-ci"),
        (setting("target", "kind", value="loop"), "need a newer autokernel-ci"),
        (lambda text: "", "not valid JSON"),
        (lambda text: "<<<<<<< HEAD\n" + text, "not valid JSON.*line 1"),
        (lambda text: "[" * 100_000, "not valid JSON"),
        (lambda text: "[]", "malformed"),
        (lambda text: text.replace('"guard"', '"gaurd"'), "lacks the key 'guard'"),
        (lambda text: text.replace("float32", "float33"), "'float33' is not a torch dtype"),
        (setting("site", value=["a"]), "site"),
        (setting("device", value=None), "device"),
        (setting("guard", "elements", value=[["1", 2]]), "elements"),
        (setting("guard", "backward", value="false"), "backward"),
        (setting("guard", "forms", 0, "equal", value=[[[0, 0], [0, 99]]]), "sizes that the call lacks"),
        (setting("guard", "forms", 0, "args", 0, "shape", -1, value=64.0), "sizes must be integers"),
        (setting("adapter", "calls", 0, "args", 0, "ops", value=[[]]), "malformed"),
        (setting("guard", "forms", 0, "args", 0, "max_shape", value=[1]), "max_shape"),
        (setting("traces", value=[[1]]), "a trace must be"),
        (setting("values", value={"BLOCK": 4}), "no constant named BLOCK"),
    ],
)
def test_a_bad_binding_names_its_cause_and_the_others_still_run(change, cause, found, tmp_path):
    path = found.bind(tmp_path, "GatedMLP", "RMSNorm")
    path.write_text(change(path.read_text()))
    model, inputs = plain_llama()
    with pytest.warns(BindingWarning, match=f"w.RMSNorm.*{cause}") as caught:
        run(apply(model, root=tmp_path), inputs)
    assert len(caught) == 1
    assert hits(model) == {"w.GatedMLP": 2}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def kernel_fn(:", "SyntaxError"),
        ("import absent_backend", "absent_backend"),
        ("x = 1", "no kernel_fn"),
    ],
)
def test_a_kernel_file_that_does_not_load(source, cause, found, tmp_path):
    found.bind(tmp_path, "RMSNorm", source=source)
    assert cause in the_warning(*plain_llama(), tmp_path)


@pytest.mark.parametrize("what", ["kernels", "code", "binding"])
def test_a_pickled_model_runs_the_original_when_things_have_changed_since(what, found, tmp_path):
    path = found.bind(tmp_path, "RMSNorm")
    model, inputs = plain_llama(source=edited_llama(tmp_path))
    saved = pickle.dumps(apply(model, root=tmp_path))
    if what == "kernels":
        shutil.rmtree(tmp_path / "kernels")
    elif what == "code":
        edited_llama(tmp_path, ".mean(-1, keepdim=True)", ".sum(-1, keepdim=True)")
    else:
        path.write_text(setting("traces", value=[["return x0"]])(path.read_text()))
    with pytest.warns(BindingWarning, match="the original (code )?runs") as caught:
        loaded = pickle.loads(saved)
        assert run(loaded, inputs).isfinite()
    assert len(caught) == 1
    assert not any(hits(loaded).values())
    assert not any(hits(pickle.loads(pickle.dumps(loaded))).values())
