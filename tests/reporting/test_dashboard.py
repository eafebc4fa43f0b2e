import json
import os
import re
import subprocess
import sys
from datetime import timedelta
from html.parser import HTMLParser

import pytest
from made_up_nights import START, bundle, night, night_saying, search
from matplotlib.dates import num2date
from matplotlib.figure import Figure

from autokernel_ci.github.data_branch import BRANCH, DataBranch
from autokernel_ci.project.config import load_project
from autokernel_ci.project.git import Repository
from autokernel_ci.project.records import Roofline, SiteOutcome, Unbinding, WorkloadOutcome
from autokernel_ci.reporting.dashboard.page import dashboard_page
from autokernel_ci.reporting.dashboard.timeline import draw_steps, measurements
from autokernel_ci.reporting.plotting import KERNEL
from autokernel_ci.reporting.roofline import draw_roofline

HOSTILE = (
    '=1+1\t@octocat closes #1 "><script>alert(1)</script></title><img src=x>\n::error::no ##[error]\u202e'
)
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from autokernel_ci.cli import main; main()"


class Page(HTMLParser):
    def __init__(self, nights, experiments=None, name="models"):
        super().__init__()
        self.html, self.tags, self.text = dashboard_page(name, nights, experiments or {}), [], ""
        self.feed(self.html.partition("</style>")[2])

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, *dict(attributes)))

    def handle_data(self, data):
        self.text += f" {data.strip()}"


def with_workload(day=0, **changes):
    return night(day, workloads=[night(day).workloads[0].model_copy(update=changes)])


def with_figures(day, **changes):
    return with_workload(day, figures=night(day).workloads[0].figures.model_copy(update=changes))


def test_one_night_shows_its_figures_sites_experiments_and_spend():
    page = Page([night(failures=["a job was lost"])], {("h100", "prefill.LlamaMLP"): search(8)})
    for words in ("NVIDIA H100", "51.4 ms", "5.09 GiB", "3.02 TB/s", "8 tried", "$6.09", "a job was lost"):
        assert words in page.text
    assert "the same, within noise" in page.text and "1.06× to 1.08×" in page.text


def test_a_bundle_is_one_improvement_in_whatever_order_a_night_finds_it():
    page = Page(
        [night(1, improvements=bundle("a.Norm", "a.Gelu")), night(2, improvements=bundle("a.Gelu", "a.Norm"))]
    )
    assert [page.text.count(words) for words in ("1.18×", "a.Norm", "a.Gelu")] == [1, 1, 1]
    assert "2 kernels, proved together" in page.text and "2 nights since" in page.text


def test_a_kernel_stays_on_the_roofline_until_it_is_unbound_or_its_site_changes():
    line = Roofline(flops=1e6, bytes=1e6, peak_flops=1e12, peak_bytes=1e11)
    site = SiteOutcome(id="prefill.Norm", share=0.2, outcome="", roofline=line, original_us=500)
    found = with_workload(0, sites=[site.model_copy(update={"best_us": 77.7})])
    idle = with_workload(1, sites=[site])
    unbound = idle.model_copy(update={"unbindings": [Unbinding(site=site.id, reason="it is wrong")]})
    larger = with_workload(
        1, sites=[site.model_copy(update={"roofline": line.model_copy(update={"bytes": 2})})]
    )
    assert ["77.7" in Page([found, later]).text for later in (idle, unbound, larger)] == [True, False, False]


def test_four_hundred_nights_make_a_small_page_that_asks_for_nothing_and_does_not_vary():
    nights = [night(day, failures=["a job was lost"] * (day % 2)) for day in range(400)]
    experiments = {("h100", "prefill.LlamaRMSNorm"): search(5000)}
    page = Page(nights, experiments)
    assert len(page.html.encode()) < 400_000
    assert not re.search(r"<script|src=|url\(|@import|://", page.html)
    assert "torch 2.14.0 on 2027-01-30; torch 2.13.0 on" in page.text
    assert "200 nights since 2026-01-06" in page.text and "5,000 tried" in page.text
    assert dashboard_page("models", nights[::-1], experiments) == page.html
    weeks = re.findall(r"<title>Week from [\d-]+: \$([\d.]+)</title>", page.html)
    assert len(weeks) == 58 and sum(map(float, weeks)) == pytest.approx(
        float(re.search(r"Cost \$([\d,.]+)", page.text)[1].replace(",", "")), abs=0.5
    )


def test_with_no_nights_it_says_how_to_get_one_and_shows_older_experiments():
    assert "autokernel-ci nightly" in Page([]).text
    assert "8 tried" in Page([], {("h100", "prefill.LlamaMLP"): search(8)}).text


def steps_drawn(nights):
    axes = Figure().subplots()
    draw_steps(axes, measurements(nights, "prefill"))
    return axes, [line for line in axes.lines if line.get_color() == KERNEL]


def test_points_lie_where_their_figures_say():
    steps = [40_000, 50_000, 60_000]
    axes, (line,) = steps_drawn(
        [with_figures(day, step_us=us, original_us=60_000, noise=0) for day, us in enumerate(steps)]
    )
    ticks = {label.get_text(): label.get_position()[1] for label in axes.get_yticklabels()}
    assert (ticks["40 ms"], ticks["60 ms"]) == axes.get_ylim() == (40_000, 60_000)
    assert list(line.get_ydata()) == steps
    assert [f"{date:%b %d %H}" for date in num2date(line.get_xdata())] == [f"Jan 0{n} 02" for n in (5, 6, 7)]

    roof, axes = night(20).workloads[0].sites[1].roofline, Figure().subplots()
    ((_, at_the_ceiling),) = draw_roofline(axes, [(roof, 266, roof.floor_us)])
    assert at_the_ceiling == pytest.approx((1, 3.02)) == tuple(axes.lines[-1].get_xydata()[0])


def test_a_line_breaks_where_the_inputs_change():
    axes, lines = steps_drawn(
        [night(0), night(1), with_figures(2, inputs="longer"), with_figures(3, inputs="longer")]
    )
    assert len(lines) == 2 and [label.get_text() for label in axes.texts] == ["other inputs"]


def test_each_point_has_a_tooltip_and_nothing_is_a_link():
    page = Page([night(0), night(1)], {("h100", "prefill.LlamaMLP"): search(8)})
    tips = re.findall(r'<g class="tip">.*?<title>(.*?)</title>', page.html, re.DOTALL)
    assert [sum(words in tip for tip in tips) for words in ("with none", "5.09 GiB", "Experiment")] == [
        2,
        2,
        8,
    ]
    assert "prefill.LlamaMLP: 1.11 ms a call with a kernel" in tips
    assert "<a" not in page.html and not re.search(r'href="(?!#|data:,)', page.html)


@pytest.mark.filterwarnings("error")
def test_missing_and_absurd_figures_leave_no_broken_shapes():
    site = night().workloads[0].sites[0]
    odd = [
        {"roofline": None, "original_us": None, "cost": None},
        {"roofline": Roofline(flops=1, bytes=1, peak_flops=0, peak_bytes=0)},
        {"original_us": 0, "best_us": 0},
    ]
    sites = [site.model_copy(update=changes) for changes in odd]
    histories = [
        [night(workloads=[])],
        [night(workloads=[WorkloadOutcome(name="prefill")])],
        [night(), night()],
        [night(), night(started=START + timedelta(minutes=5))],
        [with_figures(0, peak_mb=None), with_figures(1, peak_mb=None)],
        [night(), with_figures(1, step_us=float("inf")), with_figures(2, peak_mb=0, noise=0)],
        [night(), with_workload(1, figures=None, sites=sites)],
    ]
    for nights in histories:
        page = Page(nights, {("h100", "alone"): search(0), ("h100", "one"): search(1)})
        assert not re.search(r"\b(nan|inf)\b|\bNone\b(?! in)", page.html)
    assert "Last measured on 2026-01-05" in page.text


def test_hostile_text_stays_text():
    def page(text):
        rows = [row.model_copy(update={"description": text, "reason": text}) for row in search(3)]
        later = night_saying(text).model_copy(update={"started": START + timedelta(days=2)})
        return Page([night(1), later], {("h100", text): rows, (text, text): rows}, name=text)

    hostile = page(HOSTILE)
    assert sorted(hostile.tags) == sorted(page("calm").tags)
    assert '"><script>alert(1)</script>' in hostile.text
    assert "<script" not in hostile.html and "\u202e" not in hostile.html


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    done = subprocess.run(
        ["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True
    )
    return done.stdout


def report(folder, *arguments):
    environment = {
        name: value for name, value in os.environ.items() if name not in ("GITHUB_TOKEN", "GH_TOKEN")
    }
    command = [sys.executable, "-c", WITHOUT_TORCH, "report", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture
def origin(tmp_path):
    folder = tmp_path / "origin"
    folder.mkdir()
    (folder / "pyproject.toml").write_text('[tool.autokernel.workloads.prefill]\nfactory = "w.py:make"\n')
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        git(folder, *arguments)
    return folder


def test_a_fresh_clone_reports_without_torch_and_stays_as_it_was(origin, tmp_path):
    nights = [night(-9, "a100"), night(-1), night_saying(HOSTILE), night(0, "b200")]
    DataBranch(Repository.open(origin), load_project(origin)).save(nights)
    git(tmp_path, "clone", "origin", "clone")
    clone = tmp_path / "clone"

    done = report(clone, "--json")
    page = clone / ".autokernel/dashboard/index.html"
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "dashboard": str(page),
        "nights": 4,
        "devices": ["a100", "b200", "h100"],
    }
    assert "NVIDIA A100" in page.read_text()

    done = report(clone, "--summary")
    assert done.returncode == 0 and done.stdout.startswith("## Nightly kernels: 1 failure")
    assert "NVIDIA B200" in done.stdout and "A100" not in done.stdout
    assert not re.search(r"^\s*::|##\[|@octocat|\t", done.stdout + done.stderr, re.MULTILINE)
    assert git(clone, "status", "--porcelain") == git(clone, "branch", "--list", BRANCH) == ""


def test_out_is_made_but_a_page_of_the_users_own_is_kept(origin):
    done, page = report(origin, "--out", "site/kernels"), origin / "site/kernels/index.html"
    assert done.returncode == 0 and "autokernel-ci nightly" in done.stdout
    assert os.listdir(page.parent) == ["index.html"]
    page.write_text("<h1>Mine</h1>")
    done = report(origin, "--out", "site/kernels")
    assert done.returncode == 2 and "is not a dashboard" in done.stderr
    assert page.read_text() == "<h1>Mine</h1>"
