"""The files in `stored/` were written by commit 2e1f066, from invented figures. Users have such files."""

import json
from pathlib import Path

import pytest
from made_up_nights import improvement

from autokernel_ci.project.formatting import interval
from autokernel_ci.project.records import Improvement, Night, RecipeImprovement
from autokernel_ci.project.stored import parse_record
from autokernel_ci.reporting.dashboard.page import dashboard_page
from autokernel_ci.reporting.documents import pull_request_text
from autokernel_ci.reporting.night import night_summary

REPORTS = sorted(Path(__file__).parents[2].glob("reports/*/*/improvement.json"))


def stored(kind, name):
    return parse_record(kind, (Path(__file__).parent / "stored" / name).read_bytes(), name)


def test_a_stored_improvement_opens_as_a_kernel_that_was_proved_alone():
    gain = stored(Improvement, "improvement.json")
    assert gain == improvement(experiments=[]) and gain.sites == ["rmsnorm"]
    assert pull_request_text([gain], None)[0].endswith(
        "1.18× faster on NVIDIA H100 with a kernel for rmsnorm"
    )


def test_a_stored_night_is_shown_in_the_summary_and_on_the_dashboard():
    nights = [stored(Night, "night.json")]
    for text in (night_summary(nights), dashboard_page("models", nights, {})):
        assert all(
            words in text for words in ("prefill.LlamaMLP", "1.06× to 1.08×", "5.09 GiB", "it is wrong")
        )
        assert "alone gains 1.13×" in text


def test_a_stored_night_that_advised_another_way_of_running_keeps_its_advice():
    document = json.loads(stored(Night, "night.json").model_dump_json())
    advice = {"run": "cuda-graph", "speedup": document["improvements"][0]["site_speedup"]}
    document["workloads"][0]["run_advice"] = document["improvements"][0]["run_advice"] = advice
    night = parse_record(Night, json.dumps(document).encode(), "night.json")
    assert json.loads(night.model_dump_json()) == document and "prefill.LlamaMLP" in night_summary([night])


@pytest.mark.parametrize("path", REPORTS, ids=lambda path: path.parent.name)
def test_this_repository_s_reports_open_whole_and_show_their_figures(path):
    kind = RecipeImprovement if path.parent.suffix == ".recipe" else Improvement
    gain = parse_record(kind, path.read_bytes(), str(path))
    assert json.loads(path.read_bytes()).keys() <= type(gain).model_fields.keys()
    body = pull_request_text([gain], None)[1]
    others = (getattr(gain, name, None) for name in ("compile_speedup", "eager_speedup"))
    assert all(interval(figure) in body for figure in (gain.over_today, *others) if figure)
    assert "None" not in body
