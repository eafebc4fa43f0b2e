"""Stand-ins for the remote actions, as strict as the real ones where a workflow could go wrong."""

import os
import re
import shutil
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

ENV = os.environ
ARTIFACTS = Path(ENV["STAND_IN_ARTIFACTS"])
LIGHT_JOBS = ("matrix", "publish", "changes", "comment")


def append(variable, line):
    with open(ENV[variable], "a") as file:
        print(line, file=file)


def checkout():
    def git(*arguments):
        subprocess.run(["git", *arguments], cwd=ENV["GITHUB_WORKSPACE"], check=True)

    assert ENV["WITH_PERSIST_CREDENTIALS"] == "false"
    bare, ref = f"file://{ENV['STAND_IN_BARE']}", ENV["WITH_REF"] or ENV["STAND_IN_COMMIT"]
    git("init", "--quiet", "--initial-branch=main")
    git("remote", "add", "origin", f"{ENV['GITHUB_SERVER_URL']}/{ENV['GITHUB_REPOSITORY']}.git")
    if ENV["WITH_FETCH_DEPTH"] == "0":
        git("fetch", "--quiet", bare, ref, "+refs/heads/*:refs/remotes/origin/*")
    else:
        git("fetch", "--quiet", f"--depth={ENV['WITH_FETCH_DEPTH']}", bare, ref)
    on_a_branch = ENV["GITHUB_EVENT_NAME"] != "pull_request" or ENV["WITH_REF"]
    git("checkout", "--quiet", *(["-B", "main"] if on_a_branch else ["--detach"]), "FETCH_HEAD")
    if ENV["GITHUB_JOB"] in LIGHT_JOBS:
        hide_what_a_light_install_lacks()


def hide_what_a_light_install_lacks():
    (folder := Path(ENV["RUNNER_TEMP"], "absent")).mkdir()
    for name in ("anthropic", "optuna", "pynvml", "scipy", "torch", "transformers", "triton", "tvm_ffi"):
        (folder / f"{name}.py").write_text(f"raise ModuleNotFoundError('a light install has no {name}')")
    append("GITHUB_ENV", f"PYTHONPATH={folder}:{ENV.get('PYTHONPATH', folder)}")


def upload_artifact():
    source, target = Path(ENV["WITH_PATH"]), ARTIFACTS / ENV["WITH_NAME"]
    assert not re.search(r'[":<>|*?\\/]', ENV["WITH_NAME"])
    files = [path.relative_to(source) for path in source.rglob("*") if path.is_file()]
    if not (files := [path for path in files if not any(part.startswith(".") for part in path.parts)]):
        assert ENV["WITH_IF_NO_FILES_FOUND"] != "error"
        return
    if ENV["WITH_OVERWRITE"] == "true":
        shutil.rmtree(target, ignore_errors=True)
    target.mkdir()  # a name is taken once in a run, over all its attempts
    for path in files:
        assert not re.search(r'[":<>|*?]', str(path))
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / path, target / path)


def download_artifact():
    pattern, merged = ENV["WITH_PATTERN"], ENV["WITH_MERGE_MULTIPLE"] == "true"
    patterns = pattern[1:-1].split(",") if re.fullmatch(r"\{.*,.*\}", pattern) else [pattern]
    for artifact in ARTIFACTS.iterdir():
        if any(fnmatchcase(artifact.name, one) for one in patterns):
            folder = Path(ENV["WITH_PATH"], "" if merged else artifact.name)
            shutil.copytree(artifact, folder, copy_function=copy_once, dirs_exist_ok=True)


def copy_once(source, target):
    """The real action unpacks artifacts at the same time, so two that hold one path corrupt it."""
    with open(target, "xb") as file:
        file.write(Path(source).read_bytes())


def create_github_app_token():
    """The key stands for the token that it would buy."""
    assert ENV["WITH_PERMISSION_CONTENTS"] == ENV["WITH_PERMISSION_PULL_REQUESTS"] == "write"
    append("GITHUB_OUTPUT", f"token={ENV['WITH_PRIVATE_KEY']}")


def setup_python():
    sys.exit("the jobs should reuse the installed environment")


globals()[sys.argv[1].replace("-", "_")]()
