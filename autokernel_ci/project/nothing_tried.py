"""A night that could try no kernel has failed. A night with nothing worth trying has not."""

from collections.abc import Mapping, Sequence

from autokernel_ci.project.plans import NO_TIME, Turn, WorkloadPlan
from autokernel_ci.project.records import Night

NOTHING_TRIED = "nothing could be tried"  # how that failure starts, in a stored night too
MAX_CAUSES = 3


def _failure(plans: Sequence[WorkloadPlan], turns: Mapping[str, Turn]) -> str:
    """The night's failure. Empty if nothing kept it, or its model, from trying kernels."""
    if any(turn.tried for turn in turns.values()) or any(plan.recipes.is_new for plan in plans):
        return _all_refused(turns)
    causes = [turn.hindrance for turn in turns.values() if turn.hindrance]
    if not causes and any(NO_TIME in plan.skipped.values() for plan in plans):
        causes = ["time ran out before the sites had their turns; raise --minutes"]
    distinct = list(dict.fromkeys(causes))[:MAX_CAUSES]
    return f"{NOTHING_TRIED}: {'; '.join(distinct)}" if causes else ""


def _all_refused(turns: Mapping[str, Turn]) -> str:
    """Tuned starters and recipes must not hide that the agent does nothing."""
    asked = [turn for turn in turns.values() if turn.refusal or (turn.cost and turn.cost.input_tokens)]
    is_all = asked and all(turn.refusal for turn in asked)
    return f"the model refused at every site, and wrote no kernel ({asked[0].refusal})" if is_all else ""


def failed_if_nothing_tried(night: Night, plans: Sequence[WorkloadPlan], turns: Mapping[str, Turn]) -> Night:
    """That failure goes first, in place of the turns' own failures that it repeats."""
    if not (failure := _failure(plans, turns)):
        return night
    repeated = {turn.failure for turn in turns.values() if turn.hindrance and turn.hindrance in failure}
    others = [other for other in night.failures if other not in {failure, *repeated}]
    return night.model_copy(update={"failures": [failure, *others]})


def tried_nothing(failure: str) -> bool:
    return failure.startswith(f"{NOTHING_TRIED}:")
