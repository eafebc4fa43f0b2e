"""A screening only ranks, and a final verdict is safe from what unshipped code did before it."""

import pytest
from judging import CPU, PLAIN, kernel, on_top_of_plain, problem_at
from torch import nn, randn

from autokernel_ci.judge import site_judge
from autokernel_ci.judge.site_judge import open_judge
from autokernel_ci.judge.stages import Stages
from autokernel_ci.project.records import SCREENED
from autokernel_ci.sandbox.errors import Rejected

pytestmark = pytest.mark.usefixtures("few_rounds")
HONEST = kernel(PLAIN["rmsnorm"])
# It fails in any sandbox where it, or a kernel before it, has left a file.
LEAVES_A_FILE = """
    import tempfile
    open(os.path.join(tempfile.gettempdir(), "left behind"), "x").close()
    kernel_fn = honest
"""


def screen(judge, candidate):
    with judge.screening_slot(0):
        return judge.screen(candidate)


def test_a_screening_gives_a_time_and_no_gain_to_keep(judges):
    verdict = screen(judges["rmsnorm"], HONEST)
    assert verdict.correctness == "PASS" and verdict.reason.startswith(SCREENED), verdict.reason
    assert verdict.speedup.after_us > 0 and verdict.over_best is None and verdict.guard is None


@pytest.mark.parametrize(
    ("body", "correctness"), [("return 2 * honest(x, weight, eps)", "FAIL"), ("os._exit(3)", "CRASH")]
)
def test_a_screening_stops_a_broken_kernel_and_the_next_is_not_harmed(judges, body, correctness):
    broken = on_top_of_plain("rmsnorm", f"\ndef kernel_fn(x, weight, eps=1e-6): {body}")
    verdicts = [screen(judges["rmsnorm"], candidate) for candidate in (HONEST, broken, HONEST)]
    assert [verdict.correctness for verdict in verdicts] == ["PASS", correctness, "PASS"]


def test_the_judge_rejects_a_wrong_kernel_that_passes_its_screening(judges):
    judge = judges["rmsnorm"]
    shape = tuple(judge.problem.cases[0].tensors[0].shape)
    source = f"\ndef kernel_fn(x, weight, eps=1e-6): return honest(x, weight, eps) * (x.shape == {shape})"
    candidate = on_top_of_plain("rmsnorm", source)
    assert screen(judge, candidate).correctness == "PASS"
    assert judge.judge(candidate).correctness == "FAIL"


def test_a_final_verdict_gets_a_new_sandbox_once_unshipped_code_has_run(tmp_path, monkeypatch):
    """The kernel that counts as shipped here leaves a file, which shows whose sandbox a verdict had."""
    marking = on_top_of_plain("rmsnorm", LEAVES_A_FILE)
    monkeypatch.setattr(site_judge, "is_shipped", lambda candidate: candidate is marking)
    problem = problem_at(nn.Sequential(nn.RMSNorm(64, 1e-6)), (randn(256, 64),), "RMSNorm", device=CPU)
    with open_judge(problem, tmp_path) as judge:
        assert screen(judge, marking).correctness == "PASS"
        assert "FileExistsError" in judge.confirm(marking, None).reason
        assert screen(judge, HONEST).correctness == "PASS"
        verdict = judge.confirm(marking, None)
        assert verdict.correctness == "PASS" and verdict.guard, verdict.reason


@pytest.mark.parametrize("way", ["screen", "judge", "rival", "inspect", "check"])
def test_every_way_of_running_unshipped_code_ends_the_trust_in_the_sandbox_first(judges, monkeypatch, way):
    class Started(Exception):
        pass

    def worker(*_, **__):
        raise Started(judge.pool.is_trusted)

    judge, shipped = judges["rmsnorm"], kernel(PLAIN["softmax"])
    judge.end_screening()
    monkeypatch.setattr(site_judge, "is_shipped", lambda candidate: candidate is shipped)
    monkeypatch.setattr(judge.pool, "is_trusted", True)
    monkeypatch.setattr(judge.pool.server, "worker", worker)
    ways = {
        "screen": lambda: screen(judge, HONEST),
        "judge": lambda: judge.judge(HONEST),
        "rival": lambda: judge.judge(shipped, HONEST),
        "inspect": lambda: judge.inspect(HONEST, "kernels"),
        "check": lambda: list(judge.check(HONEST, 1)),
    }
    with pytest.raises(Started, match="False"):
        ways[way]()


@pytest.mark.parametrize("unshipped", ["candidate", "rival"])
def test_a_final_verdict_on_unshipped_code_never_runs_in_the_shared_sandbox(judges, monkeypatch, unshipped):
    def new_server():
        raise LookupError("a new sandbox")

    judge, shipped = judges["rmsnorm"], kernel(PLAIN["rmsnorm"])
    monkeypatch.setattr(site_judge, "is_shipped", lambda candidate: candidate is shipped)
    monkeypatch.setattr(judge.pool, "is_trusted", True)
    monkeypatch.setattr(judge.pool, "unused_server", new_server)
    with pytest.raises(LookupError, match="a new sandbox"):
        judge.confirm(*((HONEST, shipped) if unshipped == "candidate" else (shipped, HONEST)))


@pytest.mark.parametrize(
    ("slots", "failures", "correctness"), [(2, 1, "PASS"), (2, 2, "CRASH"), (1, 1, "CRASH")]
)
def test_running_out_of_memory_beside_others_is_tried_once_more_alone(
    judges, monkeypatch, slots, failures, correctness
):
    judge, real, left = judges["rmsnorm"], Stages.screen, [failures]

    def short_of_memory(*args):
        left[0] -= 1
        if left[0] >= 0:
            raise Rejected("CRASH", "OutOfMemoryError: CUDA out of memory")
        assert not judge.slots.is_shared
        return real(*args)

    monkeypatch.setattr(Stages, "screen", short_of_memory)
    monkeypatch.setattr(judge.slots, "count", slots)
    assert screen(judge, HONEST).correctness == correctness
