import json
import re
from xml.etree import ElementTree

import matplotlib
import pytest
from made_up_nights import bundle, experiments, improvement, night, night_saying, on_recipe, search, speedup
from rendered_text import HOSTILE, tags

from autokernel_ci.project.formatting import duration, times
from autokernel_ci.project.records import Cost, Improvement, Night, Roofline
from autokernel_ci.project.results import parse_results
from autokernel_ci.reporting.documents import pull_request_text, report_files
from autokernel_ci.reporting.night import night_summary

LINK = "https://github.example/acme/models/blob/abc/reports/h100/rmsnorm"


def with_text(text, copies=1, rows=3):
    names = ("site", "target", "family", "backend", "workload", "run", "device", "device_name", "stop_reason")
    lists = {name: [text] * copies for name in ("cases", "guard", "notes", "overlaps")}
    tables = {name: {f"{n}{text}": text for n in range(copies)} for name in ("values", "versions")}
    cost = Cost(agent=text, model=text)
    return improvement(
        **dict.fromkeys(names, text), **lists, **tables, cost=cost, experiments=experiments(rows, text)
    )


def test_the_first_screen_holds_what_a_reviewer_decides_on():
    gain = improvement(site="prefill.rmsnorm", peak_mb=4830, original_peak_mb=5210)
    title, body = pull_request_text([gain], LINK)
    first, folded = body.replace("&nbsp;", " ").split("<details>", 1)
    assert title == "Make prefill 1.18× faster on NVIDIA H100 with a kernel for prefill.rmsnorm"
    assert "| **The whole step** | 51.2 ms | 43.5 ms | 1.18× (1.17× to 1.19×) |\n" in first
    assert "5.09 GiB today, and 4.72 GiB with this PR (−7.3%)" in first
    assert "3.1e-03 with this PR, and 4.2e-03 for your own code" in first
    assert "dimension is 2048" in first and "torch 2.11.0" in first
    assert f"({LINK}/roofline.svg?raw=true)" in first
    assert "\nautokernel-ci verify prefill\n" in first and "Another process used the card." in first
    for detail in ("2 tried, 1 kept", "bfloat16[4, 2048, 2048]", "3.02 TB/s"):
        assert detail in folded
    for file in ("progress.svg?raw=true", "results.tsv", "report.md"):
        assert f"({LINK}/{file})" in folded


def test_a_bundle_has_a_row_for_each_kernel_and_claims_no_gain_for_one_alone():
    norm, rotary = bundle("norm", "rotary", peak_mb=4830, compile_speedup=speedup(51_200, 43_400))
    changes = {"site_speedup": speedup(300, 100), "kind": "region", "outputs": ["loss"], "notes": ["Hot."]}
    rotary = rotary.model_copy(update=changes)
    title, body = pull_request_text([norm, rotary], LINK.replace("rmsnorm", "norm"))
    assert title == "Make prefill 1.18× faster on NVIDIA H100 with 2 kernels proved together: norm, rotary"
    assert "proved together, and not for any of them alone" in body and body.count("| 1.18× (") == 1
    rows = [line for line in body.splitlines() if line.startswith("| [")]
    assert [("| 10.00× |" in row, "| 3.00× |" in row) for row in rows] == [(True, False), (False, True)]
    assert f"({LINK.replace('rmsnorm', 'rotary')}/report.md)" in rows[1]
    assert "(../rotary/report.md)" in pull_request_text([norm, rotary], None)[1]
    assert body.count("Another process used the card.") == body.count("Hot.") == 1
    assert 'outputs=["loss"])`; `rotary` only under `torch.compile`.' in body
    report = report_files(rotary)["report.md"].decode()
    assert "not proved alone" in report and "this kernel" not in body + report


def test_a_bundle_of_hostile_text_keeps_its_structure_and_its_size():
    def text(words, count):
        sites = [f"{number}{words}" for number in range(count)]
        members = [with_text(words).model_copy(update={"site": site, "bundle": sites}) for site in sites]
        return pull_request_text(members, LINK)

    title, body = text(HOSTILE, 2)
    assert tags(body) == tags(text("calm", 2)[1]) and "<" not in title
    shown = re.sub(r"\(https://github\.example/[\w%/.-]+\)", "", body)  # without our own links' addresses
    assert not re.search(r"@\w|#\d|GH-\d|://x|^::", f"{title}\n{shown}", re.MULTILINE)
    title, body = text("&" * 190, 200)
    assert len(title) <= 256 and len(body) <= 60_000 and body.rstrip().endswith("/improvement.json)")


def test_a_search_with_no_candidates_has_no_progress_plot_and_no_link_to_one():
    gain = improvement(experiments=experiments(1))
    body = pull_request_text([gain], LINK)[1]
    assert "progress.svg" not in report_files(gain) and "progress.svg" not in body
    assert "roofline.svg" in body and "None" not in body and "**Peak memory** was not measured" in body


def test_files_and_experiments_are_neither_written_to_json_nor_read_from_it():
    stored = json.loads(night(improvements=[improvement(files={"kernel.py": b"pass"})]).model_dump_json())
    assert not {"files", "experiments"} & stored["improvements"][0].keys()
    rows = [row.model_dump() for row in experiments()]
    stored["improvements"][0] |= {"files": {"../../conftest.py": "pass"}, "experiments": rows}
    (read,) = Night.model_validate_json(json.dumps(stored)).improvements
    assert (read.files, read.experiments) == ({}, [])


def test_the_last_line_says_what_a_binding_needs():
    def last_line(**changes):
        body = pull_request_text([improvement(**changes)], None)[1]
        return next(line for line in body.splitlines() if line.startswith("Once merged"))

    for changes in ({}, {"kind": "region", **on_recipe()}):
        assert last_line(**changes).endswith("passed to `autokernel_ci.apply(model)`.")
    assert last_line(kind="region", outputs=["loss"]).endswith(
        '`autokernel_ci.apply(model, outputs=["loss"])`, and only under `torch.compile`. '
        "The model's other outputs are dropped under `torch.compile`."
    )
    odd = last_line(outputs=["`<img>\n@octocat"])
    assert "<img" not in odd and "@octocat" not in odd and odd.endswith("under `torch.compile`.")


def test_the_pull_request_and_the_report_state_the_cost():
    def line(cost):
        body = pull_request_text([improvement(cost=cost)], None)[1]
        return next((line for line in body.splitlines() if line.startswith("**Cost**")), None)

    paid = Cost(agent="claude", minutes=7.26, model="opus", input_tokens=1_204_000, output_tokens=31_500)
    assert line(None) is None
    assert line(Cost(agent="search", minutes=2)).endswith("2.0 minutes of the `search` agent.")
    assert line(paid).endswith(
        "1,204,000 input tokens (cached ones included) and 31,500 output tokens of `opus`."
    )
    assert "$3.46 at the configured prices" in line(paid.model_copy(update={"dollars": 3.456}))
    assert "under" in line(paid.model_copy(update={"dollars": 0.001}))
    assert line(paid) in report_files(improvement(cost=paid))["report.md"].decode()


def test_hostile_text_changes_no_structure_and_refers_to_nothing():
    title, body = pull_request_text([with_text(HOSTILE)], LINK)
    assert tags(body) == tags(pull_request_text([with_text("calm")], LINK)[1])
    assert not re.search(r"@\w|#\d|GH-\d|://x|^::", f"{title}\n{body}", re.MULTILINE)
    assert "\n" not in title and "<" not in title
    files = report_files(with_text(HOSTILE))
    report = files["report.md"].decode()
    assert "@octocat" not in report and tags(report).count("img") == 2
    assert not any("img" in element.tag for element in ElementTree.fromstring(files["roofline.svg"]).iter())
    lines = [line.split("\t") for line in files["results.tsv"].decode().splitlines()]
    assert len(lines) == 4 and len(set(map(len, lines))) == 1
    assert not any(cell.startswith(("=", "::")) for line in lines for cell in line)
    assert parse_results(files["results.tsv"], "results.tsv") == experiments(text=HOSTILE)


@pytest.mark.parametrize("text", [HOSTILE, "---", "- item", "+ item", "1. item", "2) item", "> quote"])
def test_hostile_text_changes_no_structure_in_the_summary(text):
    summary = night_summary([night_saying(text)], {}, [f"{text} "])
    assert tags(summary) == tags(night_summary([night_saying("calm")], {}, ["calm "]))
    assert not re.search(r"@\w|#\d|GH-\d|://x|^::", summary, re.MULTILINE)


def test_the_summary_starts_with_what_needs_a_person():
    pulls = {
        "autokernel/h100/prefill.LlamaMLP": "https://github.example/acme/models/pull/7",
        "autokernel/unbind/h100/prefill.LlamaMLP": "https://github.example/acme/models/pull/8",
    }
    summary = night_summary([night_saying("boom"), night(1, "a100")], pulls, ["a job was lost", "boom"])
    assert summary.startswith(
        "## Nightly kernels: 2 failures, drift in 1 workload, 1 improvement, 1 kernel to"
    )
    parts = ["a job was lost", "accepted baseline", "**1.07×**", "/pull/7)", "/pull/8)", "### NVIDIA A100"]
    places = [summary.index(part) for part in [*parts, "Spent on all devices"]]
    assert places == sorted(places)
    assert "| `prefill.LlamaMLP` | 42% |" in summary and "Embedding" not in summary


def test_a_quiet_night_raises_no_alarm():
    summary = night_summary([night(1)])
    assert summary.startswith("## Nightly kernels: no improvement\n") and "[!" not in summary
    assert "a job was lost" in night_summary([], failures=["a job was lost"])


def test_a_huge_night_fits_a_step_summary_whole():
    summary = night_summary([night_saying("&" * 400, 45)] * 2)
    assert len(summary.encode()) < 2**20 and "Spent on all devices" in summary


@pytest.mark.parametrize(("text", "copies"), [("8 warps", 1), ("&" * 2000, 200)], ids=["ordinary", "long"])
def test_five_thousand_experiments_fit_and_the_best_are_shown(text, copies):
    title, body = pull_request_text([with_text(text, copies, 5000)], LINK)
    assert len(title) <= 256 and len(body) <= 60_000
    assert body.count("</details>") == 4 and "of 5000 rows" in body
    assert all(f"\n| {number} | " in body for number in (0, 1, 4999))


def test_report_files_read_back_and_do_not_vary():
    files = report_files(improvement())
    assert set(files) == {"report.md", "roofline.svg", "progress.svg", "results.tsv", "improvement.json"}
    assert Improvement.model_validate_json(files["improvement.json"]) == improvement(experiments=[])
    assert parse_results(files["results.tsv"], "results.tsv") == experiments()
    assert "| Kernel | 26.0 µs | 2.58 TFLOP/s | 2.58 TB/s | 85% |" in files["report.md"].decode()
    with matplotlib.rc_context({"font.size": 30, "lines.linewidth": 9}):
        assert report_files(improvement()) == files


def test_pictures_stay_small_and_have_both_themes():
    files = report_files(improvement(experiments=search(5000)))
    for svg in (files["roofline.svg"], files["progress.svg"]):
        assert len(svg) < 50_000 and ElementTree.fromstring(svg).tag.endswith("svg")
        assert b'style="fill: #ffffff"' in svg and b'[style*="fill: #ffffff"]{fill:#0d1117' in svg
    best = [row for row in search(5000) if row.kept][-1]
    assert times(best.speedup_vs_pytorch).encode() in files["progress.svg"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("flops", "traffic"), [(0, 6.7e7), (1e9, 0), (0, 0), (1e12, 1e3)])
def test_the_plot_copes_with_any_counts(flops, traffic):
    roofline = Roofline(flops=flops, bytes=traffic, peak_flops=668e12, peak_bytes=3.02e12)
    svg = report_files(improvement(roofline=roofline, device_name="$^$", experiments=[]))["roofline.svg"]
    assert ElementTree.fromstring(svg).tag.endswith("svg")
    assert b"Original: 260" in svg and b"Kernel: 26.0" in svg
    assert (b"Floor:" in svg) == bool(flops or traffic)


def test_figures_keep_small_gains_visible():
    assert [times(ratio) for ratio in (1, 1.004, 1.25, None)] == ["1.00×", "1.004×", "1.25×", "–"]
    assert [duration(us) for us in (0.5, 999.7, 1016, 2.5e6)] == ["0.500 µs", "1,000 µs", "1.02 ms", "2.50 s"]
