"""The commands as a user meets them: their errors, and `extract` then `bench`."""

import json
import shutil
from pathlib import Path

import pytest
from scratch_repository import CONFIG, MODEL, ScratchRepository

from autokernel_ci.cli.running import inert

RAISES = MODEL.replace("h = self.up(x)", "raise ValueError('the batch is ragged')")
HALF_GRADIENT = """
def kernel_fn(x):
    y = x.softmax(-1)
    return y.detach() + (y - y.detach()) / 2
"""


@pytest.mark.parametrize(
    ("model", "config", "arguments", "cause"),
    [
        (MODEL, CONFIG.replace(":chat", ":chatt"), ["nightly"], "no function named chatt"),
        (MODEL, CONFIG.replace("factory", "factroy"), ["nightly"], "did you mean factory"),
        (RAISES, CONFIG, ["nightly"], "ValueError: the batch is ragged (workloads.py:"),
        (MODEL, CONFIG, ["nightly", "--minutes", "0"], "--minutes must be more than 0"),
        (MODEL, CONFIG, ["optimize", "chat.Nrm"], "such as chat.Norm"),
        (MODEL, CONFIG, ["bench", "workloads.py", "--family", "gelu"], "no family is named 'gelu'"),
        (MODEL, CONFIG, ["bench", "absent.py", "--family", "rmsnorm"], "no kernel file absent.py"),
        (MODEL, CONFIG, ["bench", "workloads.py", "--site", "Norm", "--backward"], "goes with --family"),
        (MODEL, CONFIG, ["bench", "workloads.py", "--backward"], "give either --site or --family"),
    ],
    ids=["factory", "key", "model", "minutes", "site", "family", "file", "backward", "backward alone"],
)
def test_bad_input_gets_a_short_message_and_status_2(tmp_path, model, config, arguments, cause):
    repository = ScratchRepository(tmp_path, model, config, forked=True)
    out, err = repository.run(*arguments, "--json", status=2)
    assert cause in err and cause in json.loads(out)["error"]
    assert "Traceback" not in err and len(err) < 500


def test_a_night_needs_a_git_repository(tmp_path):
    repository = ScratchRepository(tmp_path, forked=True)
    shutil.rmtree(tmp_path / ".git")
    _, err = repository.run("nightly", status=2, env={"GIT_CEILING_DIRECTORIES": str(tmp_path.parent)})
    assert "not in a git repository" in err and len(err) < 500


def test_what_extract_writes_passes_bench_and_an_edit_is_kept(tmp_path):
    repository = ScratchRepository(tmp_path, forked=True)
    kernel = Path(repository.json("extract", "chat.Feed", "--backend", "cpu")["kernel"])
    cases = json.loads(kernel.with_name("cases.json").read_text())["cases"]
    assert cases[0]["args"][0]["shape"] == [8, 1024, 16] and "gelu_tanh" in cases[0]["kernel_fn"][0]["args"]
    reference = kernel.with_name("reference.py").read_text()
    assert "autokernel_ci" not in reference
    assert repository.json("bench", kernel, "--site", "chat.Feed")["correctness"] == "PASS"

    wrong = reference.replace("def reference", "def kernel_fn").replace('approximate="tanh"', "")
    kernel.write_text(wrong)
    verdict = repository.json("bench", kernel, "--site", "Feed", status=1)
    assert (verdict["correctness"], verdict["speedup"], verdict["backend"]) == ("FAIL", None, "cpu")
    assert "Kept your edited" in repository.run("extract", "chat.Feed", "--backend", "cpu")[0]
    assert kernel.read_text() == wrong and repository.git("status", "--porcelain") == ""


def test_bench_checks_a_family_s_gradients(tmp_path):
    repository = ScratchRepository(tmp_path, forked=True)
    (tmp_path / "wrong.py").write_text(HALF_GRADIENT)
    verdict = repository.json("bench", "wrong.py", "--family", "softmax", "--backward", status=1)
    assert verdict["correctness"] == "FAIL" and "gradient of input 0" in verdict["reason"]


def test_a_compiled_workload_is_judged_against_the_compiled_site(tmp_path):
    repository = ScratchRepository(tmp_path, config=CONFIG + 'run = "compile"\n', forked=True)
    (tmp_path / "slow.py").write_text(
        "def kernel_fn(x, w, eps): return x * (x * x).mean(-1, True).add(eps).rsqrt() * w"
    )
    verdict = repository.json("bench", "slow.py", "--site", "chat.Norm")
    assert (verdict["correctness"], verdict["backend"]) == ("PASS", "pytorch") and verdict["speedup"]


def test_a_kernel_gets_no_secret_and_changes_no_file(tmp_path):
    repository = ScratchRepository(tmp_path)
    checks = {check["name"]: check for check in repository.json("doctor")["checks"]}
    assert checks["config"]["status"] == checks["git"]["status"] == "ok"
    if checks["isolation"]["status"] != "ok":
        pytest.skip(checks["isolation"]["detail"])
    (tmp_path / "nosy.py").write_text(
        "import os\n"
        "found = [os.environ.get('GITHUB_TOKEN'), os.path.exists('.git/config')]\n"
        "found.append(os.access('workloads.py', os.W_OK))\n"
        "raise ValueError(f'\\n::error::{found} {os.access(\"workloads.py\", os.R_OK)}')"
    )
    out, _ = repository.run(
        "bench", "nosy.py", "--family", "softmax", status=1, env={"GITHUB_TOKEN": "decoy"}
    )
    assert "[None, False, False] True" in out and "\n::" not in out


@pytest.mark.parametrize(
    "text", ["::error::x", "a\n  ::stop-commands::x", "a\r::error::x", "##[error]x", "\x1b[2J"]
)
def test_text_stays_text_in_a_log(text):
    safe = inert(text)
    assert not any(line.lstrip().startswith("::") for line in safe.splitlines())
    assert "##[" not in safe and "\x1b" not in safe
