"""usage: ./bench "what I changed"                  judge kernel.py
       ./bench --tune                            try the values in its TUNABLES
       ./bench --profile kernels|ptx|counters    take a closer look at it
       ./bench --restore                         replace it with the best kernel so far
       ./bench --done                            end the turn

Exit status: 0 with any verdict, 2 for a wrong command or a turn that is over.
"""

# A copy of this file is the work folder's `./bench`, so it imports only the standard library.
# It talks through files, which also works from an agent's own sandbox, and from a long path.
import fcntl
import json
import os
import sys
import time

REQUEST, ANSWER = ".request-", ".answer-"


def is_served(folder: int) -> bool:
    """The harness locks the folder for as long as it answers."""
    try:
        fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return True
    return False


def main() -> int:
    os.chdir(os.path.dirname(os.path.abspath(__file__)))
    folder, name = os.open(".", os.O_RDONLY), f"{time.time_ns()}-{os.getpid()}"
    with open(f".draft-{name}", "w") as file:
        json.dump([word[:1000] for word in sys.argv[1:100]], file)
    os.rename(f".draft-{name}", REQUEST + name)
    while is_served(folder) and not os.path.exists(ANSWER + name):
        time.sleep(0.05)
    try:
        with open(ANSWER + name, "rb") as answer:
            status, text = json.load(answer)
        os.unlink(ANSWER + name)
    except FileNotFoundError:
        status, text = 2, "Your turn is over: nothing answers in this folder any more."
    sys.stdout.buffer.write(f"{text}\n".encode(errors="replace"))
    return int(status)


if __name__ == "__main__":
    sys.exit(main())
