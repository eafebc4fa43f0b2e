"""The kernel to export, with the tuned values and measured figures of its binding if it has one."""

import ast
import sys
from dataclasses import dataclass
from pathlib import Path

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.project.records import Improvement
from autokernel_ci.project.results import read_results
from autokernel_ci.project.stored import parse_record
from autokernel_ci.runtime.binding import Binding, read_binding
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.kernel_file import BINDING_FILE, KERNEL_FILE
from autokernel_ci.runtime.store import RECIPE_FILE


@dataclass(frozen=True)
class ExportedKernel:
    candidate: Candidate
    binding: Binding | None = None
    figures: Improvement | None = None
    why_no_figures: str = ""


def read_kernel(file: Path) -> ExportedKernel:
    if file.name == RECIPE_FILE or (file / RECIPE_FILE).exists():
        raise CannotRun(f"{file} is a recipe, which holds no kernel to export")
    file = file / KERNEL_FILE if file.is_dir() else file
    candidate, folder = Candidate.read(file), file.resolve().parent
    if file.stem != Path(KERNEL_FILE).stem or not (folder / BINDING_FILE).exists():
        return ExportedKernel(candidate, why_no_figures="it is not a merged kernel")
    try:
        binding = read_binding(folder / BINDING_FILE)
    except (OSError, ValueError) as error:
        raise CannotRun(f"{folder / BINDING_FILE} cannot be used: {error}") from error
    candidate = candidate.with_values(binding.values)
    root = folder.parent.parent.parent
    path = root / "reports" / folder.parent.name / folder.name / "improvement.json"
    if not path.is_file():
        return ExportedKernel(candidate, binding, why_no_figures="it has no report")
    figures = parse_record(Improvement, path.read_bytes(), str(path))
    if (figures.site, figures.device, figures.values) != (binding.site, binding.device, binding.values):
        return ExportedKernel(
            candidate, binding, why_no_figures="its report is of another binding or other values"
        )
    if _digests_compare(candidate, figures) and _is_edited(candidate, path.with_name("results.tsv")):
        return ExportedKernel(candidate, binding, why_no_figures="its code has changed since it was measured")
    return ExportedKernel(candidate, binding, figures)


def _digests_compare(candidate: Candidate, figures: Improvement) -> bool:
    """A digest is of the code as Python prints it, and each version prints f-strings in its own way."""
    if figures.versions.get("python", "").split(".")[:2] == list(map(str, sys.version_info[:2])):
        return True
    return not any(
        isinstance(node, ast.JoinedStr) for node in ast.walk(ast.parse(candidate.files[KERNEL_FILE]))
    )


def _is_edited(candidate: Candidate, results: Path) -> bool:
    rows = read_results(results) if results.is_file() else []
    judged = {row.candidate for row in rows if row.candidate}
    return bool(judged) and candidate.digest not in judged
