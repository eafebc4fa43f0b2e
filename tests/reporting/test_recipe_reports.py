"""What pull requests, the summary and the dashboard say of recipes, and of the kernels on top of them."""

import re
from importlib import metadata

import pytest
from made_up_nights import bundle, evidence, improvement, night, on_recipe, recipe_choice, recipe_gain
from rendered_text import HOSTILE, tags

from autokernel_ci.project import devices
from autokernel_ci.project.baselines import Baseline, drifts
from autokernel_ci.project.records import RecipeImprovement, Unbinding
from autokernel_ci.reporting.dashboard.page import dashboard_page
from autokernel_ci.reporting.dashboard.timeline import measurements
from autokernel_ci.reporting.documents import pull_request_text, report_files
from autokernel_ci.reporting.night import night_summary


def screens(*members):
    """The title, the first screen and what is folded."""
    title, body = pull_request_text(members, None)
    return title, *body.replace("&nbsp;", " ").split("<details>", 1)


def test_the_one_table_has_a_row_for_each_size_and_one_for_the_step():
    title, first, _ = screens(improvement(**on_recipe(), versions={"transformers": "5.2.0", "peft": "0.19"}))
    speedups = "2.50× (2.49× to 2.51×) | 1.25× (1.24× to 1.26×)"
    assert [line for line in first.splitlines() if line.startswith("| ")] == [
        "| Size | As you run it today (eager) | The best free way | With this PR | Over today "
        "| Over the best free way |",
        f"| `int64[1, 128]`, each of 2 | 6.40 ms | 3.20 ms | 2.56 ms | {speedups} |",
        f"| `int64[4, 2048]` | 38.4 ms | 19.2 ms | 15.4 ms | {speedups} |",
        f"| **The whole step** | 51.2 ms | 25.6 ms | 20.5 ms | {speedups} |",
    ]
    assert title == (
        "Make prefill 2.50× faster on NVIDIA H100 with a recipe and a kernel for rmsnorm "
        "(1.25× over the best free way)"
    )
    assert "Of that, this kernel gives 1.25×" in first and "torch.compile runs each Block" in first
    assert "transformers 5.2.0, peft 0.19" in first and "`rmsnorm`: the last dimension is 2048" in first


@pytest.mark.parametrize(
    "members",
    [[recipe_gain()], [improvement()], [improvement(**on_recipe())], bundle("a", "b", **on_recipe())],
    ids=["recipe", "no evidence", "kernel", "bundle"],
)
def test_every_first_screen_has_exactly_one_table(members):
    assert tags(screens(*members)[1]).count("table") == 1


@pytest.mark.parametrize(
    ("changes", "figure", "ending"),
    [
        (on_recipe(is_merged=True), "1.25×", "with a kernel for rmsnorm"),
        ({"evidence": evidence(51_200, 25_600, 40_960)}, "1.25×", "rmsnorm (0.62× over the best free way)"),
        ({"evidence": evidence(51_200, None, 40_960)}, "1.25×", "with a kernel for rmsnorm"),
        (
            on_recipe() | {"evidence": evidence(51_200, None, 20_480)},
            "2.50×",
            "(1.25× over the recipe alone)",
        ),
        (on_recipe() | {"bundle": list("abcdefghij" * 9)}, "2.50×", "… (1.25× over the best free way)"),
    ],
)
def test_the_title_is_over_today_and_names_the_gain_over_the_free_way_if_it_differs(changes, figure, ending):
    title = screens(improvement(**changes))[0]
    assert title.startswith(f"Make prefill {figure} faster") and title.endswith(ending) and len(title) <= 256


def test_a_recipe_s_pull_request_says_what_it_does_and_what_it_costs():
    gain = recipe_gain("cuda-graphs", peak_mb=6144, original_peak_mb=5120)
    title, first, folded = screens(gain)
    assert title == "Make prefill 2.00× faster on NVIDIA H100 with a recipe (1.00× over the best free way)"
    for words in (
        "torch.compile runs each Block; each size that repeats is replayed as a CUDA graph.",
        "5.00 GiB today, and 6.00 GiB with this PR (+20.0%)",
        "took 64.0 s on one core. That is paid back after 2,500 steps.",
        "one line turns it on: `autokernel_ci.apply(model)`",
        "If you close this pull request, later nights look for kernels for the way that the job runs today",
    ):
        assert words in first
    assert "| compiled whole | 31.0 ms |" in folded and "results.tsv" not in folded and "svg" not in first
    files = report_files(gain)
    assert set(files) == {"report.md", "improvement.json"} and b"| compiled whole |" in files["report.md"]
    assert RecipeImprovement.model_validate_json(files["improvement.json"]) == gain


@pytest.mark.parametrize(("after", "seconds"), [(51_200, 64), (60_000, 64), (25_600, 0), (25_600, 1e308)])
def test_no_payback_is_claimed_without_a_saving_and_a_cost(after, seconds):
    gain = recipe_gain(after=after, recipe=recipe_choice(first_step_seconds=seconds))
    assert "paid back" not in screens(gain)[1]


@pytest.mark.parametrize(
    ("run", "removed"),
    [
        ("eager", []),
        ("compile", ["`torch.compile` line"]),
        ("cuda-graph", ["CUDA graph capture"]),
        ("compile+cuda-graph", ["`torch.compile` line and CUDA graph capture"]),
    ],
)
def test_the_user_is_told_to_remove_what_would_defeat_the_recipe(run, removed):
    for gain in (recipe_gain(run=run), improvement(run=run, **on_recipe())):
        assert re.findall(r"Remove your own (.*)\.\*\*", screens(gain)[1]) == removed
    assert "Remove your own" not in screens(improvement(run=run))[1]


def test_hostile_text_in_a_recipe_or_its_evidence_stays_text_and_fits():
    def text(words, copies=1):
        figures = evidence(51_200, 25_600, 25_600)
        sizes = [figures.sizes[0].model_copy(update={"size": words})] * copies
        choice = recipe_choice(owner=words, tried={f"{n}{words}": words for n in range(copies)})
        figures = figures.model_copy(update={"sizes": sizes, "free_way": words})
        return pull_request_text([recipe_gain(recipe=choice, evidence=figures, device_name=words)], None)

    title, body = text(HOSTILE)
    assert tags(body) == tags(text("calm")[1]) and "<" not in title
    assert not re.search(r"@\w|#\d|GH-\d|://x|^::", f"{title}\n{body}", re.MULTILINE)
    body = text("&" * 400, 500)[1]
    assert len(body) <= 60_000 and body.count("</details>") == 2 and "**The whole step**" in body


def test_the_summary_and_the_dashboard_count_a_recipe_s_gain_once():
    found = {"recipes": [recipe_gain()], "improvements": [improvement(**on_recipe())]}
    gone = [Unbinding(site="decode.recipe", reason="it is slower")]
    nights = [night(1, **found), night(2, **found, unbindings=gone)]
    summary = night_summary(nights[1:], {"autokernel/h100/prefill.recipe": "https://github.example/pull/7"})
    assert summary.startswith("## Nightly kernels: 2 improvements, 1 recipe to remove")
    recipe, kernel = (line for line in summary.splitlines() if "| NVIDIA H100 |" in line)
    assert "**2.00×**" in recipe and "/pull/7)" in recipe
    assert "**1.25×** (1.24× to 1.26×), on top of the recipe" in kernel

    page = dashboard_page("models", nights, {})
    table = page.partition("Improvements found")[2].partition("</table>")[0]
    assert re.findall(r'"good">(.*?)<', table) == ["2.00×", "1.25×"] and table.count("2 nights since") == 2
    assert "Recipe to remove" in page and "2.50×" not in table + summary


def test_the_libraries_versions_join_a_history_without_drift(monkeypatch):
    monkeypatch.setattr(devices, "MODEL_LIBRARIES", ("pytest", "no-such-library"))
    assert devices.library_versions() == {"pytest": metadata.version("pytest")}
    before = night(1)
    after = night(2, versions=before.versions | devices.library_versions())
    assert not drifts(Baseline.of(before, {}), "prefill", before.workloads[0].figures, after, 0.05)
    assert not any(measurements([before, after], "prefill").change)
