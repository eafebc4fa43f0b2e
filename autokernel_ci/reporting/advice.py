"""The words for a change of `run` that would gain more than kernels do."""

from autokernel_ci.project.formatting import interval
from autokernel_ci.project.records import RunAdvice
from autokernel_ci.project.runs import replays
from autokernel_ci.reporting.markdown import Markdown

_HOW = {
    "eager": "in eager",
    "compile": "under `torch.compile`",
    "cuda-graph": "as a CUDA graph",
    "compile+cuda-graph": "under `torch.compile` in a CUDA graph",
}
_GRAPH = " (a graph needs fixed shapes and addresses, and replays no Python)"


def advice_words(advice: RunAdvice, has_kernels: bool) -> Markdown:
    """A sentence to follow a colon. It holds no text from a user."""
    rival = ", which beats this night's kernels" if has_kernels else ""
    return Markdown(
        f"{_HOW[advice.run]} with no kernels, a step runs at {interval(advice.speedup)} the speed{rival}; "
        f'if your code can run it that way{_GRAPH * replays(advice.run)}, set `run = "{advice.run}"`'
    )
