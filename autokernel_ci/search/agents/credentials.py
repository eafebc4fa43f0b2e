"""The variables that hold a key for Claude. Asking about them does not import Anthropic's library."""

import os

CREDENTIALS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")


def has_credentials() -> bool:
    return any(os.environ.get(name, "").strip() for name in CREDENTIALS)
