"""The files through which a step gives GitHub Actions its outputs and its summary."""

import os


def append_to(variable: str, text: str) -> None:
    """Does nothing outside Actions, where `variable` is unset."""
    if path := os.environ.get(variable):
        with open(path, "a", encoding="utf-8", errors="replace") as file:
            file.write(text)
