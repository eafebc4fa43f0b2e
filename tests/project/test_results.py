import codecs
import csv
import io
import os

import pandas as pd
import pytest

from autokernel_ci.project import results
from autokernel_ci.project.records import Experiment
from autokernel_ci.project.results import format_results, parse_results, read_results, write_results
from autokernel_ci.runtime.errors import CannotRun

CONTRACT = (
    "experiment\ttag\tkernel_type\tthroughput_tflops\tlatency_us\tpct_peak\t"
    "speedup_vs_pytorch\tcorrectness\tpeak_vram_mb\tdescription"
)


def row(number=0, **changes):
    fields = {"tag": "baseline", "kernel_type": "rmsnorm", "correctness": "PASS", "description": "original"}
    return Experiment(experiment=number, **fields | changes)


ROWS = [
    row(latency_us=1016.25, speedup_vs_pytorch=1.0, kept=True),
    row(1, description='8 warps, "wide" µs', pct_peak=92.7, throughput_tflops=1e-05, seed=2**62 + 1),
    row(2, correctness="CRASH", reason="line 1\nline 2", candidate="00e12"),
]
CLEAN = format_results(ROWS)


def as_spreadsheet(text):
    saved = io.StringIO()
    cells = (line.split("\t") for line in text.splitlines())
    csv.writer(saved, delimiter="\t", quoting=csv.QUOTE_ALL).writerows(cells)
    return saved.getvalue().replace("true", "TRUE").replace("false", "FALSE")


def test_rows_survive_a_round_trip_under_the_contract_header(tmp_path):
    path = tmp_path / "site" / "results.tsv"
    write_results(path, ROWS)
    header = path.read_text().splitlines()[0]
    assert header.startswith(CONTRACT) and header.endswith("\tformat")
    assert read_results(path) == ROWS
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "text",
    [
        "=1+1",
        "+x",
        "-x",
        "@name",
        " =1",
        "\t=1",
        '"open',
        "'",
        "'=",
        "a\tb\r\nc",
        r"C:\new\u0041",
        "\0\x1b\x85\u2028",
    ],
)
def test_text_is_inert_and_comes_back_unchanged(text):
    rows = [row(tag=text, description=text, reason=text), row(1)]
    written = format_results(rows)
    cells = written.splitlines()[1].split("\t")
    assert len(written.splitlines()) == 3 and len(cells) == len(results.COLUMNS)
    assert all(cell.isprintable() and not cell.lstrip().startswith(tuple('=+-@"')) for cell in cells)
    assert list(pd.read_csv(io.StringIO(written), sep="\t").experiment) == [0, 1]
    assert parse_results(written.encode(), "results.tsv") == rows


def test_whatever_is_written_can_be_read():
    written = format_results([row(reason="\x00" * 200_000, latency_us=float("inf"))])
    (read,) = parse_results(written.encode(), "results.tsv")
    assert len(read.reason) == results.MAX_TEXT and read.latency_us is None


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-16-be"),
        as_spreadsheet(CLEAN).encode(),
        ("\n" + CLEAN.replace("\n", "\t\n\t\t\n\n")).encode(),
        CLEAN.rstrip().encode(),
    ],
    ids=["bom", "crlf", "cr", "utf16", "utf16le", "utf16be", "spreadsheet", "blanks", "no-last-newline"],
)
def test_files_saved_by_other_programs_read_like_clean_ones(data):
    assert parse_results(data, "results.tsv") == ROWS


def test_the_contract_columns_are_enough():
    text = f"{CONTRACT}\n3\tv3\tmatmul\t1.5\t20\t45.5%\t1.25x\tPASS\t\tsee C:\\new\n"
    (read,) = parse_results(text.encode(), "results.tsv")
    assert (read.pct_peak, read.speedup_vs_pytorch, read.peak_vram_mb) == (45.5, 1.25, None)
    assert read.description == "see C:\\new"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1016.25", "1016,25", "line 2, column latency_us: found '1016,25'"),
        ("1016.25", "inf", "line 2, column latency_us: found 'inf'"),
        ("CRASH", "MAYBE", "line 4, column correctness: found 'MAYBE'"),
        ("CRASH", "", "line 4, column correctness"),
        ("\t1\n", "\t2\n", "line 2, column format.*upgrade autokernel-ci"),
        ("\tlatency_us", "", "line 1.*lacks latency_us"),
        ("\tseed", "\ttag", "repeats tag"),
        ("\t", ",", "separated by commas; save it as tab-separated"),
        ("\t00e12", "", "line 4: 16 cells under a header of 17"),
        ("8 warps", '"8 warps', "line 3.*badly quoted"),
        (CLEAN, "", "expected a tab-separated header"),
    ],
    ids=range(11),
)
def test_bad_files_name_the_place(old, new, message):
    with pytest.raises(CannotRun, match=message):
        parse_results(CLEAN.replace(old, new).encode(), "results.tsv")


def test_missing_oversized_and_undecodable_files_are_refused(tmp_path, monkeypatch):
    path = tmp_path / "results.tsv"
    with pytest.raises(CannotRun, match="No such file"):
        read_results(path)
    path.write_bytes(CLEAN.encode("cp1252"))
    with pytest.raises(CannotRun, match=r"line 3.*save it as UTF-8"):
        read_results(path)
    monkeypatch.setattr(results, "MAX_BYTES", 100)
    with pytest.raises(CannotRun, match="over the limit"):
        read_results(path)


def test_a_failed_write_keeps_the_old_rows(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    path = tmp_path / "results.tsv"
    write_results(path, ROWS[:1])
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_results(path, ROWS)
    assert read_results(path) == ROWS[:1]
    assert list(tmp_path.iterdir()) == [path]


def test_an_earlier_release_s_timing_failure_opens_as_untimed():
    reasons = ("timing: the clocks differ", "timing, case 1: output[0] is 0, expected 1")
    stored = format_results([row(correctness="FAIL", reason=reason) for reason in reasons])
    untimed, wrong = parse_results(stored.encode(), "results.tsv")
    assert untimed == row(correctness="TIMEOUT", reason="could not be timed: the clocks differ")
    assert untimed.is_untimed and not wrong.is_untimed
