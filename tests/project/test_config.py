"""`[tool.autokernel]`, as people write and mistype it."""

import pytest

from autokernel_ci.project.config import NotConfigured, load_project, project_if_configured
from autokernel_ci.runtime.errors import CannotRun

TOP = "[tool.autokernel]\n"
CHAT = "[tool.autokernel.workloads.chat]\n"
FACTORY = CHAT + 'factory = "workloads.py:chat"\n'


def load(folder, text, encoding="utf-8", newline=None):
    (folder / "pyproject.toml").write_text(text, encoding, newline=newline)
    return load_project(folder)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_encodings_and_line_ends(encoding, newline, tmp_path):
    project = load(tmp_path, TOP + 'root = "modèles"\nsite-minutes = 2\n' + FACTORY, encoding, newline)
    chat = project.config.workloads["chat"]
    assert (project.root, project.config.site_minutes) == (tmp_path / "modèles", 2)
    assert (chat.factory, chat.step, chat.run, chat.outputs) == (
        "workloads.py:chat",
        "inference",
        "eager",
        None,
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CHAT + 'factroy = "a.py:b"', "tool.autokernel.workloads.chat.factroy (did you mean factory?)"),
        (TOP + "site_minutes = 1", "did you mean site-minutes?"),
        ('[tool.autokernel.workload.chat]\nfactory = "a.py:b"', "did you mean workloads?"),
        (TOP + "zzz = 1", "keys: version, root"),
        (FACTORY + 'agent = "search"', "it belongs under [tool.autokernel]"),
        (TOP + 'factory = "a.py:b"', "it belongs under [tool.autokernel.workloads.NAME]"),
        (TOP + 'site-minutes = "5"', "site-minutes: input should be a valid number, not '5'"),
        (TOP + "site-minutes = inf", "site-minutes: input should be a finite number"),
        (TOP + "min-speedup = 0.5", "min-speedup: input should be greater than or equal to 1"),
        (TOP + "version = 2", "version: input should be 1, not 2"),
        (TOP + 'agent-command = "prog arg"', "agent-command: input should be a valid list"),
        (TOP + 'workloads = {chat = "a.py:b"}', "workloads.chat: it should be a table, not 'a.py:b'"),
        ('[[tool.autokernel.workloads]]\nfactory = "a.py:b"', "workloads: it should be a table"),
        (FACTORY + 'step = "training"', "'inference' or 'train', not 'training'"),
        (FACTORY + 'outputs = "loss"', "outputs: input should be a valid list, not 'loss'"),
        (FACTORY + "outputs = []", "at least 1 item"),
        (FACTORY + "batch = 2", "`batch` goes with `model`"),
        (FACTORY + 'model = "gpt2"', "either `factory` or `model`"),
        (CHAT, "either `factory` or `model`"),
        (CHAT + 'model = ""', "model: string should have at least 1 character"),
        (CHAT + 'factory = "workloads.chat"', 'not like "file.py:name"'),
        (FACTORY.replace(".chat]", '."../up"]'), "the name '../up' must be"),
        (TOP + "root = ", "not valid TOML"),
        (TOP + 'root =\N{NO-BREAK SPACE}"."\r\n', r"""column 7): 'root =\xa0"."'"""),
        (FACTORY + FACTORY, "line 3"),
    ],
)
def test_a_mistake_is_named_in_one_line(text, cause, tmp_path):
    with pytest.raises(CannotRun) as caught:
        load(tmp_path, text)
    assert cause in str(caught.value)
    assert len(str(caught.value)) < 400 and "\n" not in str(caught.value)


def test_a_legacy_encoding_is_named(tmp_path):
    with pytest.raises(CannotRun, match="save it as UTF-8"):
        load(tmp_path, "# modèles\n" + FACTORY, "cp1252")


def test_no_config_is_not_the_same_as_a_broken_one(tmp_path):
    assert project_if_configured(tmp_path) is None
    with pytest.raises(NotConfigured, match=r"no \[tool.autokernel\] table"):
        load(tmp_path, "[tool.ruff]\n")
    for table in ("autokernel-ci", "autokernel_ci", "AutoKernel"):
        (tmp_path / "pyproject.toml").write_text(FACTORY.replace("autokernel", table))
        with pytest.raises(CannotRun, match=f"rename .tool.{table}. to .tool.autokernel."):
            project_if_configured(tmp_path)


def test_a_subfolder_is_told_where_the_project_is(tmp_path):
    load(tmp_path, FACTORY)
    (tmp_path / "src").mkdir()
    with pytest.raises(NotConfigured) as caught:
        load_project(tmp_path / "src")
    assert str(caught.value).endswith(f"Run from {tmp_path}")


def test_choosing_workloads(tmp_path):
    project = load(tmp_path, FACTORY + FACTORY.replace(".chat]", ".embed]"))
    assert (project.workload_names(), project.workload_names("embed")) == (["chat", "embed"], ["embed"])
    with pytest.raises(CannotRun, match=r"no workload is named 'caht'.* has chat, embed"):
        project.workload_names("caht")
    with pytest.raises(CannotRun, match="has no workloads"):
        load(tmp_path, TOP).workload_names()


def test_the_scratch_folder_ignores_itself(tmp_path):
    folder = load(tmp_path, FACTORY).scratch("a", "b")
    assert folder.is_dir() and (folder.parents[1] / ".gitignore").read_text() == "*\n"
