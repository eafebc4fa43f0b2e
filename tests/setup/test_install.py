"""The action's install, with the real pip and small made-up wheels. No index is used but one on disk."""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from autokernel_ci.setup.requirements.files import read_requirements
from autokernel_ci.setup.workflows import WorkflowSettings, render

ROOT = Path(__file__).resolve().parents[2]
STEP = yaml.safe_load(render("action", WorkflowSettings("")))["runs"]["steps"][2]
OWN = ["torch>=2.11,<2.15", "pandas>=2.2", "transformers>=5; extra == 'models'"]
TORCH = """
from types import SimpleNamespace
__version__, version, cuda = {!r}, SimpleNamespace(cuda={!r}), SimpleNamespace(is_available=bool)
"""
SITE = "lib/python{}.{}/site-packages".format(*sys.version_info)


def wheel(folder, name, version, requires=(), files=()):
    stem = f"{name.replace('-', '_')}-{version}"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as archive:
        for file, text in dict(files).items():
            archive.writestr(file, text)
        lines += [f"Requires-Dist: {line}" for line in requires]
        archive.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines))
        archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{stem}.dist-info/RECORD", "".join(f"{n},,\n" for n in archive.namelist()))
    return path


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    """Wheels as on PyPI and in PyTorch's index, ours, and an empty environment with this one's pip."""
    top = tmp_path_factory.mktemp("wheels")
    for version in "2.8.0", "2.11.0", "2.12.0", "2.14.0", "2.15.0":
        wheel(top / "pypi", "torch", version, files={"torch.py": TORCH.format(version, "13.0")})
    for version in "2.11.0+cu126", "2.12.0+cu126", "2.14.0+cu126", "2.11.0+cu128":
        code, folder = TORCH.format(version, f"12.{version[-1]}"), top / "index" / version[-5:] / "torch"
        name = wheel(folder, "torch", version, files={"torch.py": code}).name
        with (folder / "index.html").open("a") as page:
            page.write(f'<a href="{name}">{name}</a>')
    wheel(top / "pypi", "pandas", "2.2", ["numpy>=2"])
    wheel(top / "pypi", "old-tool", "1.0", ["numpy<2"])
    for name, version in ("numpy", "1.26"), ("numpy", "2.0"), ("einops", "1"), ("transformers", "5"):
        wheel(top / "pypi", name, version)
    folders = "", "runtime", "setup", "setup/requirements"
    paths = (path for folder in folders for path in (ROOT / "autokernel_ci" / folder).glob("*.py"))
    files = {str(path.relative_to(ROOT)): path.read_text() for path in paths}
    ours = wheel(top / "a $(touch planted) 'b'", "autokernel-ci", "0.1", OWN, files)
    venv.create(top / "empty", symlinks=True)
    (top / "empty" / SITE / "pip").symlink_to(Path(find_spec("pip").origin).parent)
    return SimpleNamespace(top=top, ours=ours)


@pytest.fixture
def install(shelf, tmp_path):
    """Runs the action's step. Returns the versions that it installed, or its error."""

    def install(requirements=None, pyproject="", gpu=None, files=(), **inputs):
        (project := tmp_path / "a b").mkdir()
        texts = {"pyproject.toml": pyproject, "requirements.txt": requirements, **dict(files)}
        for name, text in texts.items():
            if text is not None:
                (project / name).write_text(text)
        script(tmp_path / "bin/python", f'cp -a "{shelf.top}/empty/." "$4"')  # `python -m venv`, but quick
        script(tmp_path / "bin/nvidia-smi", f"echo '{gpu}'" if gpu else "exit 9")
        env = {
            "PATH": f"{tmp_path}/bin:{os.defpath}",
            "RUNNER_TEMP": str(tmp_path),
            "GITHUB_OUTPUT": str(tmp_path / "output"),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_NO_CACHE_DIR": "1",
            "PIP_INDEX_URL": (shelf.top / "none").as_uri(),
            "PIP_FIND_LINKS": str(shelf.top / "pypi"),
            "TORCH_INDEX": (shelf.top / "index").as_uri(),
        }
        env |= {"INSTALL": "full", "SOURCE": str(shelf.ours), "PROJECT": "a b", "MORE": "", "DEVICE": "cuda"}
        shell = [shutil.which("bash"), "-eo", "pipefail", "-c", STEP["run"]]
        done = subprocess.run(shell, cwd=tmp_path, env=env | inputs, capture_output=True, text=True)
        assert not (tmp_path / "planted").exists()
        if done.returncode:
            assert done.returncode == 2 and not (tmp_path / "output").exists(), done.stderr
            return done.stderr.splitlines()[-1]
        site = Path((tmp_path / "output").read_text().strip().removeprefix("bin=")).parent / SITE
        return {found.name: found.version for found in distributions(path=[str(site)])}

    return install


def test_a_light_install_has_nothing_of_the_project_and_no_torch(install):
    assert set(install("einops", INSTALL="light", MORE="einops")) == {"autokernel-ci", "pandas", "numpy"}


def test_a_full_install_takes_every_list_and_keeps_a_pin(install):
    pyproject = '[project]\ndependencies = ["Autokernel_CI>=0.1"]\n[tool.autokernel.workloads.b]\nmodel = "b"'
    found = install("torch==2.12.0", pyproject, gpu="580.65.06, 9.0", MORE="numpy\neinops")
    assert found["torch"] == "2.12.0" and {"transformers", "einops", "pandas"} <= found.keys()


def test_a_file_with_hashes_keeps_its_pin(install, shelf):
    digest = hashlib.sha256(next(shelf.top.glob("pypi/torch-2.12*")).read_bytes()).hexdigest()
    assert install(f"torch==2.12.0 \\\n    --hash=sha256:{digest}\n    # via us\n")["torch"] == "2.12.0"


def test_an_open_range_gets_the_newest_supported_release(install):
    assert install("torch", gpu="550.54.15, 8.0", DEVICE="cpu")["torch"] == "2.14.0"


@pytest.mark.parametrize(
    ("requirements", "pyproject", "named"),
    [
        ("torch==2.8.0", "", ["torch==2.8.0", ">=2.11"]),
        (None, '[project]\ndependencies = ["torch==2.8.0"]', ["torch==2.8.0", ">=2.11"]),
        ("-c pins.txt\nnumpy", "", ["numpy==1.26", "pandas 2.2 depends on numpy>=2"]),
        ("old-tool==1.0", "", ["old-tool 1.0 depends on numpy<2", "numpy>=2"]),
        ("{pypi}/numpy-1.26-py3-none-any.whl", "", ["numpy==1.26", "numpy>=2"]),
    ],
    ids=["pin", "pyproject", "constraint", "dependency", "path"],
)
def test_a_pin_that_cannot_be_kept_stops_the_install(install, shelf, requirements, pyproject, named):
    requirements = requirements and requirements.format(pypi=shelf.top / "pypi")
    error = install(requirements, pyproject, files={"pins.txt": "numpy==1.26"})
    assert error.startswith("::error::these requirements conflict") and all(part in error for part in named)


@pytest.mark.parametrize(
    ("gpu", "requirements", "expected"),
    [("550.54.15, 8.0", "torch==2.12.0", "2.12.0+cu126"), ("570.86.10, 10.0", None, "2.11.0+cu128")],
)
def test_an_older_driver_gets_a_build_that_it_can_run(install, gpu, requirements, expected):
    assert install(requirements, gpu=gpu)["torch"] == expected


def test_a_build_that_the_driver_cannot_run_stops_the_install(install, shelf):
    error = install(gpu="550.54.15, 8.0", TORCH_INDEX=(shelf.top / "none").as_uri())
    assert "CUDA 13.0 needs NVIDIA driver 580 or later, and this machine has 550" in error


def test_requirements_files_are_read_as_pip_reads_them(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/a.txt").write_text("b[x] >= 1 ; os_name == 'posix'\r\n-c../pins", encoding="utf-16")
    (tmp_path / "pins").write_text("c==2 --hash=sha256:0  # why\n")
    lines = [
        "a==1 \\\n --hash=sha256:0",
        "--requirement=more/a.txt",
        "-e .",
        "d @ file:///d",
        "e-1.whl",
        "--pre",
    ]
    (tmp_path / "all").write_text("\n".join(lines))
    listed = read_requirements(tmp_path / "all")
    assert (listed.required, listed.constraints) == (["a==1", "b[x] >= 1 ; os_name == 'posix'"], ["c==2"])
    assert listed.complete
    (tmp_path / "all").write_text("-r ${PINS}")
    assert not read_requirements(tmp_path / "all").complete
