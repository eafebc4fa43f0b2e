"""The files in `stored/` were written by commit 2e1f066, from invented figures. Users have such files."""

from pathlib import Path

from made_up_nights import improvement

from autokernel_ci.project.records import Improvement, Night
from autokernel_ci.project.stored import parse_record
from autokernel_ci.reporting.dashboard.page import dashboard_page
from autokernel_ci.reporting.documents import pull_request_text
from autokernel_ci.reporting.night import night_summary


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
