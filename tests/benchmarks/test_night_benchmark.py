"""Nights in a new repository, and the merging of their branches."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from autokernel_ci.project.config import load_project
from benchmarks import model_table, night
from benchmarks.night_repository import git


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command with nights that make a branch for each of a job's files, or fail if it has none."""
    root = tmp_path / "root"
    monkeypatch.chdir(Path(__file__).parents[2])

    def command(files):
        def start_night(folder, minutes, report, job, *_):
            assert minutes == 2 and load_project(folder).config.workloads[job].run == "eager"
            improvements = [{"branch": f"{job}-{n}", "speedup": 1.1} for n in range(len(files[job]))]
            for improvement, name in zip(improvements, files[job], strict=True):
                git(folder, "switch", "--quiet", "--create", improvement["branch"])
                (folder / name).write_text(improvement["branch"])
                for words in ["add", name], ["commit", "-m", name], ["switch", "--quiet", "-"]:
                    git(folder, *words)
            report.write_text(json.dumps({"improvements": improvements}) if improvements else "")
            return SimpleNamespace(wait=lambda: 0 if improvements else 2)

        monkeypatch.setattr(night, "start_night", start_night)
        with pytest.raises(SystemExit) as stopped:
            night.main([*files, "--minutes", "2", "--root", str(root), "--device", "cpu"])
        return stopped.value.code, {path.name: path.read_text() for path in root.glob("*.txt")}

    return command


def test_every_branch_of_every_night_is_merged(run):
    merged = {"a.txt": "t5-0", "b.txt": "t5-1", "c.txt": "gpt2-0"}
    assert run({"t5": ["a.txt", "b.txt"], "gpt2": ["c.txt"]}) == (0, merged)


def test_a_conflict_is_reported_and_left_out(run, capsys):
    assert run({"t5": ["a.txt", "a.txt", "b.txt"]}) == (1, {"a.txt": "t5-0", "b.txt": "t5-2"})
    assert "could not merge t5-1" in capsys.readouterr().out


def test_a_failed_night_is_reported_and_the_next_one_runs(run, capsys):
    assert run({"t5": [], "vae": ["a.txt"]}) == (1, {"a.txt": "vae-0"})
    assert "t5: exit status 2" in capsys.readouterr().out


def test_a_folder_in_use_is_refused(run, tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "root" / "mine.txt").write_text("kept")
    assert run({"t5": ["a.txt"]}) == (2, {"mine.txt": "kept"})


def test_a_real_night_leaves_a_root_for_the_race(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    shared = ["t5", "--tiny", "--device", "cpu", "--root", str(tmp_path)]
    with pytest.raises(SystemExit, match="0"):
        night.main([*shared, "--minutes", "3"])
    is_merged = "  merged " in capsys.readouterr().out  # on a busy machine, no gain may be proved
    with pytest.raises(SystemExit, match="0"):
        model_table.main([*shared, "--contenders", "eager", "ours", "--seconds", "0"])
    table = capsys.readouterr().out
    assert "geometric mean of 1 of 1" in table and ("no kernel runs" in table) != is_merged
