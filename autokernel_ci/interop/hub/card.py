"""The repository's README.md. All that comes from a kernel or a report is escaped."""

import ast
import json
from pathlib import Path

from autokernel_ci.interop.hub.launcher import defines, function
from autokernel_ci.interop.hub.source import ExportedKernel
from autokernel_ci.interop.hub.variant import Variant
from autokernel_ci.reporting.markdown import Markdown
from autokernel_ci.reporting.templating import markdown_templates
from autokernel_ci.runtime.kernel_file import KERNEL_FILE

_LANGUAGES = {"triton": "Triton", "cuda": "CUDA", "cpu": "C++", "pytorch": "plain PyTorch"}


def render_card(origin: ExportedKernel, variant: Variant, name: str, licence: str) -> bytes:
    """`name` and `licence` have been checked, so they are safe as they are."""
    tree = ast.parse(variant.files[KERNEL_FILE])
    kernel_fn = function(tree, "kernel_fn")
    parameters = _without_types(kernel_fn.args) if kernel_fn else "..."
    constants = origin.candidate.inlined().literals()
    tunables = constants.get("TUNABLES")
    shown = {*origin.candidate.values, *(tunables if isinstance(tunables, dict) else ())}
    template = Path(__file__).with_name("card.md.jinja").read_text(encoding="utf-8")
    card = markdown_templates().from_string(template)
    return card.render(
        name=Markdown(name),
        licence=Markdown(json.dumps(licence)),
        backend=origin.candidate.backend,
        language=_LANGUAGES[origin.candidate.backend],
        summary=(ast.get_docstring(tree) or "").split("\n\n")[0],
        signature=f"kernel_fn({parameters})",
        takes_module=parameters.split(",")[0] == "module",
        has_supports=defines(tree, "supports"),
        has_backward=constants.get("BACKWARD") is True,
        values={key: repr(value) for key, value in constants.items() if key in shown},
        is_tuned=bool(origin.candidate.values),
        variant=variant,
        figures=origin.figures,
        casts=bool(origin.binding and origin.binding.adapter and origin.binding.adapter.casts),
        why_no_figures=origin.why_no_figures,
    ).encode()


def _without_types(arguments: ast.arguments) -> str:
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(arguments)
