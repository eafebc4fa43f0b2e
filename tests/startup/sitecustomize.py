"""Runs first in each Python that a test starts, sandboxed or not: conftest.py puts it on PYTHONPATH."""

import gc
import os
import shutil
import sys

# Collections that free nothing are a third of the time that it takes to import torch.
gc.set_threshold(50_000)

# Each sandbox has an empty cache, in which Inductor's trial builds cost more than a test's few kernels.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.setdefault("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")

# Made by `make test`. A library is named by a hash of its source and flags, so a stale one is never used.
PREBUILT = os.path.join(sys.prefix, "prebuilt")
if "autokernel_ci.sandbox.fork_server" in sys.orig_argv and os.path.isdir(PREBUILT):
    shutil.copytree(PREBUILT, os.environ["AUTOKERNEL_CACHE"], dirs_exist_ok=True)
