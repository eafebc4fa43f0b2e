import base64
import hashlib
import importlib.util
import json
import os
import runpy
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch
import yaml
from binding_helpers import unstore
from forked_command import run_forked
from hub_server import REPO, TOKEN, Hub
from workflow_tools import missing

from autokernel_ci.interop.hub import upload
from autokernel_ci.interop.hub.export import export_kernel
from autokernel_ci.interop.hub.folder import MANIFEST
from autokernel_ci.interop.hub.launcher import standalone_launcher
from autokernel_ci.judge.candidate import Candidate, write_folder
from autokernel_ci.runtime.errors import CannotRun

ROOT = Path(__file__).parents[2]
PLAIN = '"""Doubles x."""\nSCALE = 2\n\ndef kernel_fn(x):\n    return SCALE * x\n'
LAUNCHER = """
import torch
import autokernel_ci

HALF = 3
library = autokernel_ci.load_native(__file__, VALUE=2 * HALF)

def kernel_fn(x):
    out = torch.empty(1)
    library.add(out, x)
    return out
"""
# Through the C interface, which compiles in a fraction of the time.
SOURCE = """
#include <tvm/ffi/c_api.h>
static float* data(const TVMFFIAny& any) {
  void* tensor = any.type_index == kTVMFFITensor ? TVMFFITensorGetDLTensorPtr(any.v_obj) : any.v_ptr;
  return static_cast<float*>(static_cast<DLTensor*>(tensor)->data);
}
extern "C" int __tvm_ffi_add(void*, const TVMFFIAny* args, int, TVMFFIAny*) {
  *data(args[0]) = *data(args[1]) + VALUE;
  return 0;
}
"""


@pytest.fixture
def with_kernels(tmp_path):
    """Runs a script in tmp_path, with the `kernels` package and without ours."""
    # By its distribution, since this repository's kernels/ folder imports under the same name.
    if not any(distributions(name="kernels")):
        missing("needs the kernels package, which `make test` installs")

    def run(script):
        start = "import sys\nsys.modules['autokernel_ci'] = None\n"
        imports = "from pathlib import Path\nimport torch\nfrom kernels import get_local_kernel\n"
        (tmp_path / "use.py").write_text(start + imports + script)
        command = [sys.executable, "use.py"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr

    return run


def kernel(folder, text=PLAIN, **sources):
    files = {"kernel.py": text} | {f"kernel.{suffix}": source for suffix, source in sources.items()}
    return (
        write_folder(folder / "source", {name: text.encode() for name, text in files.items()}) / "kernel.py"
    )


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def load(out):
    """As `kernels` does: check the digests, then import the variant under its id."""
    (variant,) = (out / "build").iterdir()
    metadata = json.loads((variant / "metadata.json").read_text())
    files = {name: content for name, content in contents(variant).items() if name != "metadata.json"}
    digests = {name: base64.b64encode(hashlib.sha256(files[name]).digest()).decode() for name in files}
    assert metadata["digest"] == {"algorithm": "sha256", "files": digests}
    spec = importlib.util.spec_from_file_location(metadata["id"], variant / "__init__.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def merged(tmp_path):
    """A copy of one of this repository's merged kernels, and of its report."""
    site = sorted(ROOT.glob("reports/*/*RMSNorm*"))[0].relative_to(ROOT / "reports")
    shutil.copytree(ROOT / "kernels/sources", tmp_path / "kernels/sources")
    return [shutil.copytree(ROOT / top / site, tmp_path / top / site) for top in ("kernels", "reports")]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_command_exports_without_running_the_kernel(tmp_path):
    file = kernel(tmp_path, PLAIN + "raise SystemExit(7)\n")
    done = run_forked(["export", file, "--name", "double", "--out", "out", "--json"], tmp_path, os.environ)
    assert json.loads(done.stdout) == {
        "out": "out",
        "variant": "torch-universal",
        "measured": False,
        "url": None,
    }
    card = (tmp_path / "out/README.md").read_text()
    assert done.returncode == 0 and "no measured figures" in card and "×" not in card


def test_cpp_exports_share_a_process_and_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOKERNEL_CACHE", str(tmp_path / "cache"))
    file = kernel(tmp_path, LAUNCHER, cpp=SOURCE)
    done = export_kernel(file, "add-six", tmp_path / "six")
    export_kernel(kernel(tmp_path, LAUNCHER.replace("= 3", "= 4")), "add-six", tmp_path / "eight")
    for gone in ("cache", "source"):
        shutil.rmtree(tmp_path / gone)
    monkeypatch.setitem(sys.modules, "autokernel_ci", None)
    six, eight = load(tmp_path / "six"), load(tmp_path / "eight")

    def both(x):
        return eight.kernel_fn(six.kernel_fn(x))

    assert done.variant.name.startswith("tvm-ffi01-cpu-") and both(torch.ones(1)) == 15
    assert torch.compile(both, fullgraph=True, backend="aot_eager")(torch.ones(1)) == 15


@pytest.mark.usefixtures("needs_nvcc")
def test_a_cuda_export_picks_the_library_for_its_card(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOKERNEL_CACHE", str(tmp_path / "cache"))
    variant = export_kernel(kernel(tmp_path, LAUNCHER, cu=SOURCE), "add", tmp_path / "out", ["8.0"]).variant
    metadata = json.loads(variant.files["metadata.json"])
    assert variant.name.startswith("tvm-ffi01-cu1") and metadata["python-depends"] == ["tvm-ffi"]
    assert metadata["backend"] == {"type": "cuda", "archs": ["8.0"]}
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "get_device_capability", lambda: (8, 9))
        module = load(tmp_path / "out")
        patch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
        with pytest.raises(ImportError, match="built for sm_80, and not for sm_90a"):
            module._native.load_native(module.kernel.__file__, VALUE=6)
    assert module.kernel_fn(torch.ones(1)) == 7


EACH_KIND = """
assert get_local_kernel(Path("plain")).kernel_fn(2) == 4
assert get_local_kernel(Path("cpp"), backend="cpu").kernel_fn(torch.ones(1)) == 11
assert get_local_kernel(Path("triton/build/torch-cuda")).supports
"""


def test_kernels_accepts_each_kind_of_build(tmp_path, monkeypatch, with_kernels):
    monkeypatch.setenv("AUTOKERNEL_CACHE", str(tmp_path / "cache"))
    export_kernel(kernel(tmp_path), "double", tmp_path / "plain")
    export_kernel(kernel(tmp_path, LAUNCHER.replace("= 3", "= 5"), cpp=SOURCE), "add", tmp_path / "cpp")
    export_kernel(ROOT / "kernels/reduce.py", "reduce", tmp_path / "triton")
    with_kernels(EACH_KIND)


def test_every_starter_stands_alone():
    for path in (path for folder in ("kernels", "cuda", "cpu") for path in (ROOT / folder).glob("*.py")):
        assert "autokernel_ci" not in standalone_launcher(Candidate.read(path))


def test_a_starter_s_operator_is_named_for_its_build(tmp_path):
    export_kernel(ROOT / "kernels/flash_attention.py", "flash-attention", tmp_path)
    module = load(tmp_path)
    assert getattr(torch.ops, f"{module.__name__}_kernel").attend


def test_a_merged_kernel_has_its_values_and_figures(tmp_path, merged):
    folder, report = merged
    edit_json(report / "improvement.json", notes=["<script> [a](b) @someone\n# x"], workload="`<b>")
    done = export_kernel(folder / "kernel.py", "rms-norm", tmp_path / "out", licence="MIT")
    card, figures = done.files["README.md"].decode(), done.origin.figures
    assert done.variant.name == "torch-cuda" and yaml.safe_load(card.split("---\n")[1])["license"] == "mit"
    assert f"{figures.site_speedup.ratio:.2f}×" in card and figures.device_name in card
    assert not any(markup in card for markup in ("<script", "[a](b)", "@someone", "\n# x", "<b>"))

    assert "together with" not in card
    edit_json(report / "improvement.json", bundle=[figures.site, "other"])
    card = export_kernel(folder, "rms-norm", tmp_path / "out").files["README.md"].decode()
    assert "| one step of the model, together with 1 other kernel |" in card

    edit_json(folder / "binding.json", values={"TILE": 512})
    done = export_kernel(folder, "rms-norm", tmp_path / "out")
    assert Candidate({"kernel.py": done.variant.files["kernel.py"]}).literals()["TILE"] == 512
    assert "other values" in done.files["README.md"].decode() and not done.origin.figures


def test_figures_from_another_version_of_python_are_kept(tmp_path, merged):
    with unstore(merged[0] / "binding.json").open("a") as file:
        file.write("NAME = f'{__name__}'\n")  # the digest of such a file depends on the version
    edit_json(merged[1] / "improvement.json", versions={"python": "3.99.0"})
    assert export_kernel(merged[0], "norm", tmp_path / "out").origin.figures


def test_an_edited_kernel_loses_its_figures(tmp_path, merged):
    with unstore(merged[0] / "binding.json").open("a") as file:
        file.write("DTYPES = ()\n")
    assert "code has changed" in export_kernel(merged[0], "norm", tmp_path / "out").origin.why_no_figures


@pytest.mark.parametrize(
    ("text", "sources", "cause"),
    [
        (PLAIN + "    from models.llama import Norm", {}, "line 6 imports models.llama"),
        (PLAIN + "from . import helper", {}, r"imports \."),
        (PLAIN + "import importlib\nimportlib.import_module('model')", {}, "computed name"),
        (PLAIN + "from autokernel_ci import apply", {}, "imports autokernel_ci"),
        (LAUNCHER, {}, "no .cpp or .cu"),
        (LAUNCHER.replace("2 * HALF", "torch.get_num_threads()"), {"cpp": ""}, "only when the kernel runs"),
        (LAUNCHER, {"cpp": "misspelt;"}, "did not compile"),
        ("x = 1", {}, "no kernel_fn"),
        ("def kernel_fn(:", {}, "line 1"),
    ],
)
def test_refuses_a_kernel_that_cannot_stand_alone(tmp_path, monkeypatch, text, sources, cause):
    monkeypatch.setenv("AUTOKERNEL_CACHE", str(tmp_path / "cache"))
    with pytest.raises(CannotRun, match=cause):
        export_kernel(kernel(tmp_path, text, **sources), "norm", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["rms_norm", "Norm", "a", "2d", "norm-", "../up", "norm\n", ""])
def test_refuses_a_bad_name(tmp_path, name):
    with pytest.raises(CannotRun, match="--name takes"):
        export_kernel(kernel(tmp_path), name, tmp_path / "out")


def test_exporting_again_loses_nothing(tmp_path):
    out, file = tmp_path / "out", kernel(tmp_path)
    with pytest.raises(CannotRun, match="not an earlier export"):
        export_kernel(file, "norm", tmp_path)
    export_kernel(ROOT / "kernels/reduce.py", "norm", out)
    (out / "LICENSE").write_text("mine")
    files = export_kernel(file, "norm", out).files
    assert contents(out) == files | {"LICENSE": b"mine"} and not (out / "build/torch-cuda").exists()
    for name in ("README.md", "build/torch-universal/kernel.py", "build/torch-universal/notes.txt"):
        edited = shutil.copytree(out, tmp_path / Path(name).stem)
        (edited / name).write_text("mine")
        before = contents(edited)
        with pytest.raises(CannotRun, match="not as an export left it"):
            export_kernel(file, "other", edited)
        assert contents(edited) == before
    edit_json(out / MANIFEST, files={"../source/kernel.py": hashlib.sha256(PLAIN.encode()).hexdigest()})
    with pytest.raises(CannotRun, match=MANIFEST):
        export_kernel(file, "norm", out)


@pytest.fixture
def hub(monkeypatch):
    hub = Hub()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    settings = {"ENDPOINT": hub.url, "HF_HUB_OFFLINE": False}
    for name, value in (settings | {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}).items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    yield hub
    hub.close()


def test_an_upload_fills_both_branches_and_drops_stale_builds(hub):
    first = {MANIFEST: b"{}", "README.md": b"---\nlicense: mit\n---\n", "build/old/kernel.so": b"\0ELF"}
    upload.check_upload(REPO)
    assert upload.upload(REPO, first) == f"{hub.url}/kernels/{REPO}" and hub.private
    assert hub.files("v1") == hub.files("main") == first | {".gitattributes": b""}
    hub.commit("main", hub.files("main") | {"LICENSE": b"mine"})
    upload.upload(REPO, {MANIFEST: b"{}", "build/new/kernel.py": b"pass"})
    assert hub.files("main") == hub.files("v1") | {"LICENSE": b"mine"}
    assert [name for name in hub.files("v1") if name.startswith("build/")] == ["build/new/kernel.py"]


def test_an_upload_is_refused_with_the_cause(hub, monkeypatch):
    hub.commit("main", {"build/theirs/kernel.py": b""})
    with pytest.raises(CannotRun, match="not an earlier export"):
        upload.upload(REPO, {MANIFEST: b"{}"})
    with pytest.raises(CannotRun, match="OWNER/NAME"):
        upload.check_upload("norm")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(CannotRun, match=r"(?s)upload failed.*401"):
        upload.upload(REPO, {MANIFEST: b"{}"})
    assert len(hub.commits) == 1


def test_an_account_that_may_not_create_kernel_repositories_is_told_how_to_ask(hub):
    hub.may_create = False
    with pytest.raises(CannotRun, match=r"may not create kernel repositories under someone.*Request Kernels"):
        upload.upload(REPO, {MANIFEST: b"{}"})
    hub.commit("main", {})  # someone else has created it
    assert upload.upload(REPO, {MANIFEST: b"{}"}) == f"{hub.url}/kernels/{REPO}"
    hub.may_write = False
    with pytest.raises(CannotRun, match=f"the token may not write to {REPO}"):
        upload.upload(REPO, {MANIFEST: b"[]"})


THROUGH_KERNELS = """
kernel = get_local_kernel(Path("out"))
arguments, expected = torch.load("call.pt", map_location="cuda")
assert kernel.supports(*arguments)
for function in kernel.kernel_fn, torch.compile(kernel.kernel_fn, fullgraph=True):
    torch.testing.assert_close(function(*arguments).float(), expected, atol=2e-2, rtol=2e-2)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["rmsnorm", "flash_attention"])
@pytest.mark.parametrize("folder", ["kernels", "cuda"])
def test_kernels_loads_an_export_and_it_matches_the_reference(tmp_path, with_kernels, folder, family):
    shapes = [(67, 1024), (1024,)] if family == "rmsnorm" else [(2, 4, 256, 64)] * 3
    arguments = [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes]
    reference = runpy.run_path(str(ROOT / "reference" / f"{family}.py"))["reference"]
    torch.save((arguments, reference(*(x.float() for x in arguments))), tmp_path / "call.pt")
    is_slow_to_build = (folder, family) == ("cuda", "flash_attention")
    archs = ["{}.{}".format(*torch.cuda.get_device_capability())] * is_slow_to_build
    export_kernel(ROOT / folder / f"{family}.py", "exported", tmp_path / "out", archs)
    with_kernels(THROUGH_KERNELS)
