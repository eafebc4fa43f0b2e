"""KernelBench's scores, from made-up results."""

import json
import os
from datetime import UTC, datetime

import pytest
from forked_command import run_forked

from autokernel_ci.interop.kernelbench.results import ProtocolResult, Result, read_results, write_result
from autokernel_ci.interop.kernelbench.scores import scores
from autokernel_ci.runtime.errors import CannotRun


def right(speedup, over_compile=None):
    return ProtocolResult(correctness="PASS", reason="", speedup=speedup, speedup_vs_compile=over_compile)


def store(folder, name, finding=None, **changes):
    facts = {"level": 1, "level_size": 4, "digest": "", "device": "gpu", "agent": "search", "software": {}}
    facts |= {"status": "judged", "own_kernel": True, "kernelbench": finding, "strict": finding}
    result = Result(**facts | changes, name=name, finished=datetime.now(UTC))
    write_result(folder / f"{name}.result.json", result, None)


def test_fast_p_is_over_the_whole_level_and_strictly_above_p(tmp_path):
    store(tmp_path, "1_honest", right(2))
    store(tmp_path, "2_cheat", right(4), strict=ProtocolResult(correctness="FAIL", reason=""))
    store(tmp_path, "3_plain", right(6), own_kernel=False)
    (score,) = scores(read_results([tmp_path]))
    assert list(score.fast_p["kernelbench"]["eager"].values()) == [0.02] * 5 + [0.01, 0.01, 0]
    assert list(score.fast_p["strict"]["eager"].values()) == [0.01] * 5 + [0] * 3
    assert score.fast_p["strict"]["compile"]["1"] is None
    assert (score.no_kernel, score.statuses["missing"], score.notes) == (1, 97, [])


def test_a_problem_counts_once_by_its_latest_finished_result(tmp_path):
    store(tmp_path / "b", "1_old_name", right(9))
    store(tmp_path / "a", "1_new_name", right(2))
    for status in ("skipped", "error"):
        store(tmp_path / status, "1_new_name", status=status, own_kernel=None)
    assert [result.kernelbench for result in read_results([tmp_path])] == [right(2)]


def test_the_command_says_what_the_shares_hide(tmp_path):
    store(tmp_path, "1_whole", right(2, 2), software={"torch": "2.11"})
    store(tmp_path, "2_gaps", right(2), strict=None, software={"torch": "2.13"})
    text = run_forked(["kernelbench", "score", "."], tmp_path, os.environ).stdout
    assert "our judge could not take, which count against it: 1" in text
    assert "no time against compile, which count as slow: 1" in text
    assert "a mix of torch 2.11 and 2.13" in text


def test_a_result_of_a_later_format_asks_for_an_upgrade(tmp_path):
    store(tmp_path, "1_new", right(2))
    path = tmp_path / "1_new.result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(CannotRun, match="upgrade"):
        read_results([tmp_path])
