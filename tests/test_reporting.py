import re
from xml.etree import ElementTree

import matplotlib
import pytest
from markdown_it import MarkdownIt

from autokernel_ci.project.records import Cost, Experiment, Improvement, Roofline, Speedup
from autokernel_ci.project.results import parse_results
from autokernel_ci.reporting import pull_request_text, report_files
from autokernel_ci.reporting.figures import duration, times

LINK = "https://github.example/acme/models/blob/abc/reports/h100/rmsnorm"
HOSTILE = (
    "@octocat closes #1 GH-2 https://x.example/issues/3 </details><img src=x> a|b \\| ``` `c`\n"
    "::error::no\r\n# big [link](u) **bold** _it_ &#64;team <!--"
)


def speedup(before, after):
    ratio = before / after
    return Speedup(
        ratio=ratio, low=ratio - 0.01, high=ratio + 0.01, before_us=before, after_us=after, pairs=40
    )


def improvement(**changes):
    fields = {
        "site": "rmsnorm",
        "target": "llama.RMSNorm",
        "family": "rmsnorm",
        "backend": "triton",
        "values": {"num_warps": 8},
        "workload": "prefill",
        "run": "eager",
        "device": "h100",
        "device_name": "NVIDIA H100",
        "versions": {"torch": "2.11.0"},
        "share": 0.17,
        "calls": 33,
        "bound": "memory",
        "cases": ["x: bfloat16[4, 2048, 2048]"],
        "guard": ["the last dimension is 2048"],
        "roofline": Roofline(flops=6.7e7, bytes=6.7e7, peak_flops=668e12, peak_bytes=3.02e12),
        "site_speedup": speedup(260, 26),
        "model_speedup": speedup(51_200, 43_500),
        "compile_speedup": speedup(51_200, 45_300),
        "error": 0.0031,
        "original_error": 0.0042,
        "stop_reason": "near the ceiling",
        "notes": ["Another process used the card."],
    }
    return Improvement(**fields).model_copy(update=changes)


def experiments(count=3, text="8 warps"):
    return [
        Experiment(
            experiment=number,
            tag="search",
            kernel_type="rmsnorm",
            correctness="PASS",
            latency_us=260 / (1 + number),
            speedup_vs_pytorch=1 + number,
            description=text,
            reason=text,
            kept=number == 1,
        )
        for number in range(count)
    ]


def with_text(text, copies=1):
    names = ("site", "target", "family", "backend", "workload", "run", "device", "device_name", "stop_reason")
    lists = {name: [text] * copies for name in ("cases", "guard", "notes")}
    tables = {name: {f"{n}{text}": text for n in range(copies)} for name in ("values", "versions")}
    cost = Cost(agent=text, model=text)
    return improvement(**dict.fromkeys(names, text), **lists, **tables, cost=cost)


def tags(markdown):
    return re.findall(r"<(/?\w+|!--)", MarkdownIt("commonmark").enable("table").render(markdown))


def test_the_first_screen_holds_what_a_reviewer_decides_on():
    title, body = pull_request_text(improvement(), experiments(), LINK)
    first, folded = body.split("<details>", 1)
    assert title == "Make prefill 1.18× faster on NVIDIA H100 with a kernel for rmsnorm"
    assert "| 51.2 ms | 43.5 ms | **1.18×** | 1.17× to 1.19× |" in first
    assert "`torch.compile` alone | 51.2 ms | 45.3 ms | 1.13× |" in first
    assert "3.1e-03 with this kernel, 4.2e-03 without" in first
    assert f"({LINK}/roofline.svg?raw=true)" in first
    assert "\nautokernel-ci verify prefill\n" in first and "Another process used the card." in first
    for detail in ("2 tried, 1 kept", "bfloat16[4, 2048, 2048]", "dimension is 2048", "2.11.0", "3.02 TB/s"):
        assert detail in folded


def test_torch_compile_is_reported_frankly():
    def body(compiled):
        return pull_request_text(improvement(compile_speedup=compiled), experiments(), None)[1]

    assert "not measured" in body(None)
    assert "gains more" in body(speedup(51_200, 30_000))
    assert "gains more" not in body(speedup(51_200, 43_400))


def test_the_pull_request_and_the_report_state_the_cost():
    def line(cost):
        first = pull_request_text(improvement(cost=cost), experiments(), None)[1].split("<details>")[0]
        return next((line for line in first.splitlines() if line.startswith("**Cost**")), None)

    paid = Cost(agent="claude", minutes=7.26, model="opus", input_tokens=1_204_000, output_tokens=31_500)
    assert line(None) is None
    assert line(Cost(agent="search", minutes=2)).endswith("2.0 minutes of the `search` agent.")
    assert line(paid).endswith(
        "1,204,000 input tokens (cached ones included) and 31,500 output tokens of `opus`."
    )
    assert "$3.46 at the configured prices" in line(paid.model_copy(update={"dollars": 3.456}))
    assert "under" in line(paid.model_copy(update={"dollars": 0.001}))
    assert line(paid) in report_files(improvement(cost=paid), experiments())["report.md"].decode()


def test_hostile_text_changes_no_structure_and_refers_to_nothing():
    title, body = pull_request_text(with_text(HOSTILE), experiments(text=HOSTILE), LINK)
    assert tags(body) == tags(pull_request_text(with_text("calm"), experiments(), LINK)[1])
    assert not re.search(r"@\w|#\d|GH-\d|://x|^::", f"{title}\n{body}", re.MULTILINE)
    assert "\n" not in title and "<" not in title
    report = report_files(with_text(HOSTILE), experiments(text=HOSTILE))["report.md"].decode()
    assert "@octocat" not in report and tags(report).count("img") == 1


@pytest.mark.parametrize(("text", "copies"), [("8 warps", 1), ("&" * 2000, 200)], ids=["ordinary", "long"])
def test_five_thousand_experiments_fit_and_the_best_are_shown(text, copies):
    title, body = pull_request_text(with_text(text, copies), experiments(5000, text), LINK)
    assert len(title) <= 256 and len(body) <= 60_000
    assert body.count("</details>") == 4 and "of 5000 rows" in body
    assert all(f"\n| {number} | " in body for number in (0, 1, 4999))


def test_report_files_read_back_and_do_not_vary():
    files = report_files(improvement(), experiments())
    assert set(files) == {"report.md", "roofline.svg", "results.tsv", "improvement.json"}
    assert Improvement.model_validate_json(files["improvement.json"]) == improvement()
    assert parse_results(files["results.tsv"], "results.tsv") == experiments()
    assert "| Kernel | 26.0 µs | 2.58 TFLOP/s | 2.58 TB/s | 85% |" in files["report.md"].decode()
    with matplotlib.rc_context({"font.size": 30, "lines.linewidth": 9}):
        assert report_files(improvement(), experiments()) == files


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("flops", "traffic"), [(0, 6.7e7), (1e9, 0), (0, 0), (1e12, 1e3)])
def test_the_plot_copes_with_any_counts(flops, traffic):
    roofline = Roofline(flops=flops, bytes=traffic, peak_flops=668e12, peak_bytes=3.02e12)
    svg = report_files(improvement(roofline=roofline, device_name="$^$"), [])["roofline.svg"]
    assert ElementTree.fromstring(svg).tag.endswith("svg")
    assert b"Original: 260" in svg and b"Kernel: 26.0" in svg
    assert (b"Floor:" in svg) == bool(flops or traffic)


def test_figures_keep_small_gains_visible():
    assert [times(ratio) for ratio in (1, 1.004, 1.25, None)] == ["1.00×", "1.004×", "1.25×", "–"]
    assert [duration(us) for us in (0.5, 999.7, 1016, 2.5e6)] == ["0.500 µs", "1,000 µs", "1.02 ms", "2.50 s"]
