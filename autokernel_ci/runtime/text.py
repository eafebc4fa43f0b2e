"""Text files as editors, shells and spreadsheets save them."""

import json


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with a byte order mark or without. Raises UnicodeDecodeError."""
    return data.decode(json.detect_encoding(data))
