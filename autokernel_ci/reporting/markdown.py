"""Text from users and kernels, made inert in GitHub's Markdown."""

import html
import re

MAX_TEXT = 300

# GitHub finds mentions, issue references and bare links after it has undone Markdown's escapes,
# and in a squashed commit's raw message. Only a zero-width space stops it in both.
_REFERENCE = re.compile(r"(?<=[@#])(?=\w)|(?<=\bgh-)(?=\d)|(?<=:)(?=//)|(?<=\bwww)(?=\.)", re.IGNORECASE)
_MARKUP = re.compile(r"[\\`*\[\]|~$]|^#|(?<![^\W_])_|_(?![^\W_])")


class Markdown(str):
    """Text that templates insert as it is. They escape every other value."""


def plain(value: object, limit: int = MAX_TEXT) -> str:
    """One line of printable text that mentions nobody and refers to nothing."""
    text = " ".join("".join(c if c.isprintable() else " " for c in str(value)).split())
    if len(text) > limit:
        text = text[: limit - 1] + "…"
    return _REFERENCE.sub("\N{ZERO WIDTH SPACE}", text)


def prose(value: object, limit: int = MAX_TEXT) -> Markdown:
    if isinstance(value, Markdown):
        return value
    return Markdown(_MARKUP.sub(r"\\\g<0>", html.escape(plain(value, limit), quote=False)))


def code(value: object) -> Markdown:
    """A code span that is safe both in a table and outside one."""
    text = plain(value)
    if re.search(r"[`|<\\]", text):
        return Markdown(f"<code>{prose(value)}</code>")
    return Markdown(f"`{text}`" if text else "")
