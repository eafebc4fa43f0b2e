"""What the tests of the sandbox share."""

import time

MIB = 2**20
PRELUDE = """
import json, os, sys, time

def attempt(action, *args):
    try:
        action(*args)
    except OSError:
        return False
    return True

def readable(path):
    return attempt(lambda: open(path).read())

def writable(path):
    return attempt(lambda: open(path, "a").close())

def report(value):
    print(json.dumps(value), flush=True)
"""


def write(path, text="decoy"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return result
