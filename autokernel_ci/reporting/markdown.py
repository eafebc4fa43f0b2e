"""Text from users and kernels, made inert in GitHub's Markdown."""

import html
import re

MAX_TEXT = 300

# GitHub finds mentions, issue references and bare links after it has undone Markdown's escapes,
# and in a squashed commit's raw message. Only a zero-width space stops it in both.
_REFERENCE = re.compile(r"(?<=[@#])(?=\w)|(?<=\bgh-)(?=\d)|(?<=:)(?=//)|(?<=\bwww)(?=\.)", re.IGNORECASE)
_MARKUP = re.compile(r"[\\`*\[\]|~$]|^#|(?<![^\W_])_|_(?![^\W_])")
_LIST_MARKER = re.compile(r"^(?=[-+](?:[ -]|$))|^[0-9]+(?=[.)](?: |$))")  # up to where a backslash goes


class Markdown(str):
    """Text that templates insert as it is. They escape every other value."""


def one_line(value: object, limit: int = MAX_TEXT) -> str:
    text = " ".join(str(value).split())[: 2 * limit]
    if not text.isprintable():
        text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return text if len(text) <= limit else text[: limit - 1] + "…"


def plain(value: object, limit: int = MAX_TEXT) -> str:
    """One line of printable text that mentions nobody and refers to nothing."""
    return _REFERENCE.sub("\N{ZERO WIDTH SPACE}", one_line(value, limit))


def prose(value: object, limit: int = MAX_TEXT) -> Markdown:
    if isinstance(value, Markdown):
        return value
    text = _MARKUP.sub(r"\\\g<0>", html.escape(plain(value, limit), quote=False))
    return Markdown(_LIST_MARKER.sub(r"\g<0>\\", text))


def code(value: object) -> Markdown:
    """A code span that is safe both in a table and outside one."""
    text = plain(value)
    if re.search(r"[`|<\\]", text):
        return Markdown(f"<code>{prose(value)}</code>")
    return Markdown(f"`{text}`" if text else "")
