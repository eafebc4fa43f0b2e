"""Writes this repository's action and workflows from the templates that `init` uses."""

from pathlib import Path

from autokernel_ci.setup.workflows import WorkflowSettings, render

ROOT = Path(__file__).resolve().parents[1]
# The action at the root installs the repository that holds it.
SETTINGS = WorkflowSettings(source="", action="./", requirements="transformers>=5.17")
FILES = {
    "action.yml": render("action", WorkflowSettings(source="")),
    ".github/workflows/nightly.yml": render("nightly", SETTINGS),
    ".github/workflows/gate.yml": render("gate", SETTINGS),
}

if __name__ == "__main__":
    for name, text in FILES.items():
        (ROOT / name).write_text(text)
