"""Git, as a person runs it."""

import subprocess


def git(folder, *arguments):
    person = ["-c", "user.name=Ada", "-c", "user.email=ada@example.com"]
    done = subprocess.run(["git", *person, *arguments], cwd=folder, check=True, capture_output=True)
    return done.stdout.decode().strip()
