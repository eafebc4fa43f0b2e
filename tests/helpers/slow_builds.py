"""A worker whose builds are scripted, for the tests of sharing the device."""

import subprocess
import sys

import torch

from autokernel_ci.runtime import native
from autokernel_ci.sandbox.compiling import open_device

# It counts in a file, so that the test can see it run, and it ends when it is told to.
COMPILER = """
import os, sys, time
while not os.path.exists(sys.argv[1]):
    with open(sys.argv[2], "a") as file:
        file.write(".")
    time.sleep(0.01)
"""


class SlowBuilds:
    def __init__(self):
        native.build = self.keep_device
        open_device("cpu")

    def build(self, done, ticks):
        return native.build(done, ticks)

    def trace(self, done, ticks):
        def backend(graph, inputs):
            self.keep_device(done, ticks)
            return graph

        return int(torch.compile(lambda x: 0 * x, backend=backend)(torch.ones(())))

    def keep_device(self, done, ticks):
        return subprocess.run([sys.executable, "-S", "-c", COMPILER, done, ticks]).returncode

    def echo(self, value):
        return value
