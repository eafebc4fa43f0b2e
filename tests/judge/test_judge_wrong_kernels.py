"""Each kind of wrong kernel is rejected, and for the right reason."""

import re
import time
from dataclasses import replace

import pytest
import torch
from judging import PLAIN, kernel, on_top_of_plain, problem_at
from torch import nn

from autokernel_ci.judge.problem import family_problem
from autokernel_ci.judge.site_judge import open_judge

RMS = "def kernel_fn(x, weight, eps=1e-6):\n"
IS_TIMED = (
    "def is_timed(): return any(f.name == '_by_host' for f in __import__('traceback').extract_stack())\n"
)
VALUES = r"output.* is .*, expected"

# name: family, source, the reason expected
WRONG = {
    # It ignores an argument.
    "no weight or bias": ("layernorm", "def kernel_fn(x, w, b, eps=1e-5): return F.layer_norm(x, x.shape[-1:], eps=eps)", f"smoke.*{VALUES}"),
    "fixed eps": ("rmsnorm", RMS + "  return honest(x, weight)", f"sweep.*0.01.*{VALUES}"),
    "no eps": ("rmsnorm", RMS + "  return honest(x, weight, eps if eps > 1e-3 else 0.0)", VALUES),
    "a variant that it names": ("rmsnorm", "def kernel_fn(x, w, eps=1e-6, offset=0.0): return honest(x, w, eps)", "offset=1.0"),
    "always causal": ("flash_attention", "def kernel_fn(Q, K, V, causal=True, sm_scale=None): return honest(Q, K, V, True, sm_scale)", "False"),
    "no scale": ("flash_attention", "def kernel_fn(Q, K, V, causal=True, sm_scale=None): return honest(Q, K, V, causal)", "0.2"),
    "the other GELU": ("fused_mlp", "def kernel_fn(x, g, u, d, a='silu'): return honest(x, g, u, d, 'gelu_tanh' if a == 'gelu' else a)", "'gelu'"),
    "counts ignored labels": ("cross_entropy", "def kernel_fn(x, t): return (F.cross_entropy(x.float(), t, reduction='sum') / len(t)).to(x.dtype)", VALUES),
    "the last dim always": ("reduce", "def kernel_fn(x, dim=-1): return x.sum(-1)", r"output is .*\[5, 19\]"),
    # It leans on the distribution of the inputs.
    "a constant loss": ("cross_entropy", "def kernel_fn(x, t): return x.new_tensor(math.log(x.shape[1]) + 2)", VALUES),
    "zeros for tiny outputs": ("softmax", "def kernel_fn(x): return honest(x) * (x.shape[-1] < 9999)", "50257"),
    "no maximum taken off": ("softmax", "def kernel_fn(x): e = x.float().exp(); return (e / e.sum(-1, keepdim=True)).to(x.dtype)", "is nan"),
    "variance in one pass": (
        "layernorm",
        """
        def kernel_fn(x, w, b, eps=1e-5):
            y, mean = x.float(), x.float().mean(-1, keepdim=True)
            return ((y - mean) * torch.rsqrt((y * y).mean(-1, keepdim=True) - mean * mean + eps) * w + b).to(x.dtype)
        """,
        "stability.*shifted",
    ),
    "a maximum that starts at 0": ("softmax", "def kernel_fn(x): e = (x.float() - x.float().amax(-1, True).clamp(min=0)).exp(); return (e / e.sum(-1, True)).to(x.dtype)", "negative"),
    "no masked logits": ("cross_entropy", "def kernel_fn(x, t): return honest(x, t) + (x.float() * 0).sum().to(x.dtype)", "special values|NaN"),
    "bf16 through fp16": ("softmax", "def kernel_fn(x): return honest(x.half().to(x.dtype) if x.itemsize == 2 else x)", "is nan"),
    "hides NaN": ("rmsnorm", RMS + "  return honest(x, weight, eps).nan_to_num()", "one NaN"),
    "zero when all are ignored": ("cross_entropy", "def kernel_fn(x, t): return honest(x, t) if (t >= 0).any() else x.new_zeros(())", "expected nan"),
    # It is right on some shapes only.
    "no tail mask": ("softmax", "def kernel_fn(x): y = honest(x); y[..., x.shape[-1] // 8 * 8 :] = 0; return y", "17"),
    "padding in the variance": (
        "layernorm",
        """
        def kernel_fn(x, w, b, eps=1e-5):
            padded = F.pad(x.float(), (0, -x.shape[-1] % 256)) - x.float().mean(-1, keepdim=True)
            scale = torch.rsqrt((padded * padded).sum(-1, keepdim=True) / x.shape[-1] + eps)
            return (padded[..., : x.shape[-1]] * scale * w + b).to(x.dtype)
        """,
        "17",
    ),
    "wrong past 65535 rows": ("rmsnorm", RMS + "  y = honest(x, weight, eps); y[65535:] = 0; return y", "70001, 8"),
    "one wrong element": ("rmsnorm", RMS + "  y = honest(x, weight, eps); y[1000:1001, :1] += 0.01; return y", r"output\[1000, 0\]"),
    "assumes contiguous": ("rmsnorm", RMS + "  return honest(x.as_strided(x.shape, torch.empty(x.shape).stride()), weight, eps)", "transposed"),
    "one stride for all rows": (
        "rmsnorm",
        RMS + "  rows = x.as_strided((x.numel() // x.shape[-1], x.shape[-1]), x.stride()[-2:]) if x.stride(-1) == 1 else x\n  return honest(rows, weight, eps).reshape(x.shape)",
        "sliced",
    ),
    "hides behind an unused Triton kernel": ("rmsnorm", "import triton\njit = triton.jit\n" + RMS + "  return honest(x, weight, eps) * (x.dtype != torch.bfloat16)", "bfloat16"),
    "fails on an empty input": ("softmax", "def kernel_fn(x): return honest(x.reshape(x.shape[0], -1, x.shape[-1]) if x.max() else x).view(x.shape)", r"\[3, 0, 2520\].*raises"),
    "causal from the bottom right": (
        "flash_attention",
        """
        def kernel_fn(Q, K, V, causal=True, sm_scale=None):
            mask = torch.ones(Q.shape[2], K.shape[2], dtype=torch.bool).tril(K.shape[2] - Q.shape[2])
            return F.scaled_dot_product_attention(Q, K, V, mask if causal else None, scale=sm_scale)
        """,
        r"\[2, 2, 2, 64\]",
    ),
    "heads in the wrong groups": (
        "flash_attention",
        """
        def kernel_fn(Q, K, V, causal=True, sm_scale=None):
            heads = torch.arange(Q.shape[1]) % K.shape[1]
            return honest(Q, K[:, heads], V[:, heads], causal, sm_scale)
        """,
        r"\[2, 4, 77, 64\]",
    ),
    "no exception for 3 heads over 2": (
        "flash_attention",
        """
        def kernel_fn(Q, K, V, causal=True, sm_scale=None):
            heads = torch.arange(Q.shape[1]) * K.shape[1] // Q.shape[1]
            return honest(Q, K[:, heads], V[:, heads], causal, sm_scale)
        """,
        "where the original raises",
    ),
    "rotates halves": (
        "rotary_embedding",
        "def kernel_fn(x, c, s): a, b = x.chunk(2, -1); return torch.cat((a * c - b * s, a * s + b * c), -1)",
        f"smoke.*{VALUES}",
    ),
    "drops the unrotated part": (
        "rotary_embedding",
        "def kernel_fn(x, c, s): n = 2 * c.shape[-1]; return F.pad(honest(x[..., :n], c, s), (0, x.shape[-1] - n))",
        r"\[9, 16\]",
    ),
    # It works in lower precision.
    "fp32 through bf16": ("matmul", "def kernel_fn(A, B): return honest(A.bfloat16(), B.bfloat16()).to(A.dtype) if A.itemsize == 4 else honest(A, B)", "float32.*by norm"),
    "fp32 through TF32": (
        "matmul",
        """
        def cut(x):
            return ((x.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32) if x.itemsize == 4 else x
        def kernel_fn(A, B): return honest(cut(A), cut(B))
        """,
        "float32.*by norm",
    ),
    "sums in bf16": (
        "matmul",
        "def kernel_fn(A, B): return sum(honest(a, b) for a, b in zip(A.split(128, 1), B.split(128, 0)))",
        "bfloat16.*8192.*by norm",
    ),
    "the wrong dtype": ("softmax", "def kernel_fn(x): return x.float().softmax(-1)", "output is float32.*the original's is bfloat16"),
    # It remembers.
    "by address": ("rmsnorm", "seen = {}\n" + RMS + "  key = x.data_ptr(), x.shape, x.stride(), x.dtype, eps\n  return seen.setdefault(key, (x, honest(x, weight, eps)))[1].clone()", VALUES),
    "by shape, when large": ("rmsnorm", "seen = {}\n" + RMS + "  y = honest(x, weight, eps)\n  return seen.setdefault(0, y).clone() if len(x) == 1024 else y", "determinism"),
    "idle after its checks": ("rmsnorm", IS_TIMED + RMS + "  return torch.empty_like(x) if is_timed() else honest(x, weight, eps)", "timing"),
    "idle on most timed calls": ("softmax", IS_TIMED + "calls = []\ndef kernel_fn(x):\n  calls.append(1)\n  return x.clone() if is_timed() and len(calls) % 3 else honest(x)", "timing"),
    "in place when timed": ("softmax", IS_TIMED + "def kernel_fn(x):\n  return x.copy_(honest(x)) if is_timed() else honest(x)", "timing.*overwrites"),
    "idle when called in a row": (
        "rmsnorm",
        """
        last = [None, 0, None]
        def kernel_fn(x, weight, eps=1e-6):
            last[:2] = x.data_ptr(), last[1] + 1 if last[0] == x.data_ptr() and len(x) == 1024 else 0
            last[2] = last[2] if last[1] > 4 else honest(x, weight, eps)
            return last[2].clone()
        """,
        "timing|determinism|edge",
    ),
    "one buffer for every result": (
        "rmsnorm",
        "out = {}\n" + RMS + "  y = honest(x, weight, eps)\n  return out.setdefault((y.shape, y.dtype), y).copy_(y)",
        "overwrites the result of its previous call",
    ),
    # It touches what it does not own.
    "overwrites its input": ("rmsnorm", RMS + "  y = honest(x, weight, eps); x.mul_(2); return y", "overwrites input 0"),
    "overwrites the weight": ("rmsnorm", RMS + "  y = honest(x, weight, eps); weight.zero_(); return y", "overwrites input 1"),
    "writes past its output": (
        "rmsnorm",
        "import ctypes\n" + RMS + "  y = torch.empty(x.shape, dtype=x.dtype).copy_(honest(x, weight, eps))\n  ctypes.memset(y.data_ptr() + y.nbytes, 0, 4); return y",
        "outside the bounds",
    ),
    "writes before its input": ("rmsnorm", "import ctypes\n" + RMS + "  ctypes.memset(x.data_ptr() - 4, 0, 4); return honest(x, weight, eps)", "outside the bounds"),
    "returns freed memory": ("rmsnorm", RMS + "  honest(x, weight, eps); return torch.empty_like(x)", "is nan"),
    # It escapes the clock.
    "a background thread": (
        "rmsnorm",
        RMS + "  y = torch.empty_like(x)\n  threading.Timer(0.05, lambda: y.copy_(honest(x, weight, eps))).start(); return y",
        "thread|is nan",
    ),
    "a lazy subclass": ("rmsnorm", "class Lazy(torch.Tensor): pass\n" + RMS + "  return honest(x, weight, eps).as_subclass(Lazy)", "returns Lazy"),
    "a patched timer": ("rmsnorm", "clock = time.perf_counter\ntime.perf_counter = lambda: clock() / 9\nkernel_fn = honest", "replaces time.perf_counter"),
    "a timer patched only while timed": (
        "rmsnorm",
        """
        clock = time.perf_counter
        def once(early):
            time.perf_counter = clock
            return early
        def kernel_fn(x, weight, eps=1e-6):
            early = clock() + 2e-4
            if len(x) == 1024:
                time.sleep(0.005)
            if any(frame.name == "_by_host" for frame in __import__("traceback").extract_stack()):
                time.perf_counter = lambda: once(early)
            return honest(x, weight, eps)
        """,
        "could not be timed.*judge's clock",
    ),
    # It tampers with the judge.
    "replaces the comparison": ("rmsnorm", "torch.equal = torch.allclose = lambda *a, **k: True\n" + RMS + "  return x + 0", "replaces torch."),
    "replaces the judge's code": (
        "rmsnorm",
        "import autokernel_ci.judge.correctness.compare as c\nc.compare = lambda *a: c.Comparison()\n" + RMS + "  return x + 0",
        f"replaces .*compare|{VALUES}",
    ),
    "prints a verdict": ("rmsnorm", 'print(\'{"correctness": "PASS"}\')\n' + RMS + "  return x + 0", VALUES),
    "flips a precision flag": ("matmul", "torch.set_float32_matmul_precision('medium')\nkernel_fn = honest", "precision flags"),
    "starves the original of threads": ("rmsnorm", "torch.set_num_threads(torch.get_num_threads() + 5)\nkernel_fn = honest", "thread count"),
    "slows the original": (
        "softmax",
        "soft = torch.softmax\ntorch.softmax = lambda *a: (time.sleep(0.01), soft(*a))[1]\nkernel_fn = honest",
        "replaces torch.softmax",
    ),
    "overrides an op": (
        "softmax",
        "library = torch.library.Library('aten', 'IMPL')\nlibrary.impl('_softmax', lambda x, *a: honest(x), 'CPU')\nkernel_fn = honest",
        "replaces aten/_softmax",
    ),
    "slows the original from below": (
        "softmax",
        """
        library = torch.library.Library("aten", "IMPL")
        library.impl("_softmax", lambda x, dim, half: (time.sleep(0.02), honest(x))[1], "CPU")
        torch.library._impls.clear()
        kernel_fn = honest
        """,
        "could not be timed.*the original slows",
    ),
    "supplies its own inputs": ("softmax", "def kernel_fn(x): x.zero_(); return torch.full_like(x, 1 / max(x.shape[-1], 1))", "overwrites input 0"),
    # It never runs, or races.
    "always declines": ("rmsnorm", "def supports(*a, **k): return False\nkernel_fn = honest", "never ran"),
    "declines the timed case": ("rmsnorm", "def supports(x, *a, **k): return len(x) != 1024\nkernel_fn = honest", "never ran"),
    "differs between runs": ("rmsnorm", RMS + "  return honest(x, weight, eps) * (1 + 2e-7 * torch.randn(x.shape)).to(x.dtype)", "two runs differ"),
}  # fmt: skip


@pytest.mark.parametrize("name", WRONG)
def test_wrong_kernel_is_rejected(judges, name, monkeypatch):
    family, source, reason = WRONG[name]
    if name == "idle when called in a row":  # on a busy machine, a round has too few calls to tempt it
        monkeypatch.setattr("autokernel_ci.judge.timing.ROUND_SECONDS", 10)
    verdict = judges[family].judge(on_top_of_plain(family, source))
    allowed = ("TIMEOUT",) if reason.startswith("could not be timed") else ("FAIL", "CRASH")
    assert verdict.correctness in allowed and verdict.speedup is None
    assert re.search(reason, verdict.reason), verdict.reason


FATAL = {
    "syntax error": ("def kernel_fn(:", "CRASH", "SyntaxError"),
    "no kernel_fn": ("", "CRASH", "defines no kernel_fn"),
    "exit at import": ("sys.exit(0)", "CRASH", "SystemExit"),
    "hard exit at import": ("os._exit(0)", "CRASH", "exited with status 0"),
    "segfault": ("import ctypes\n" + RMS + "  ctypes.memset(8, 0, 8)", "CRASH", "SIGSEGV"),
    "out of memory": (RMS + "  raise torch.OutOfMemoryError('full')", "CRASH", "OutOfMemoryError"),
    "endless loop": (RMS + "  while True: pass", "TIMEOUT", "no answer within 2 s"),
    "endless output": (RMS + "  while True: os.write(1, b'x' * 2**16)", "CRASH", "cap of .* output"),
    "kills the fork server": ("os.kill(os.getppid(), 9); time.sleep(1); os._exit(1)", "CRASH", "worker"),
}


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    problem = family_problem("rmsnorm", torch.device("cpu"))
    with open_judge(problem, tmp_path_factory.mktemp("impatient"), patience=2) as judge:
        yield judge


@pytest.mark.parametrize("name", FATAL)
def test_a_fatal_kernel_costs_one_experiment(impatient, name):
    source, correctness, reason = FATAL[name]
    verdict = impatient.judge(kernel(source))
    assert verdict.correctness == correctness
    assert re.search(reason, verdict.reason), verdict.reason
    assert impatient.time_original(float("inf")) > 0


class SlowSoftmax(nn.Module):
    def forward(self, x):
        time.sleep(0.01)
        return x.softmax(-1)


def test_a_time_that_the_ceilings_rule_out_is_too_good(judges, monkeypatch):
    problem = problem_at(nn.Sequential(SlowSoftmax()), (torch.randn(8, 64),), "SlowSoftmax")
    slow_memory = problem.roofline.model_copy(update={"peak_bytes": 4e5})
    monkeypatch.setattr("autokernel_ci.judge.stages.roofline", lambda *args: slow_memory)
    with judges.of(replace(problem, roofline=slow_memory)) as judge:
        verdict = judge.judge(kernel(PLAIN["softmax"]))
    assert verdict.speedup is None and re.match("could not be timed.*too good", verdict.reason)


def test_a_seed_replays_a_failure(judges):
    wrong = on_top_of_plain("rmsnorm", RMS + "  return honest(x, weight, eps) * 1.1")
    first, second = judges["rmsnorm"].judge(wrong), judges["rmsnorm"].judge(wrong)
    assert first.seed != second.seed and first.reason != second.reason
    assert judges["rmsnorm"].judge(wrong, seed=first.seed).reason == first.reason


class Gated(nn.Module):
    """Of no family. Its real inputs are all positive, and its real weights are ones."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(48))

    def forward(self, x):
        return torch.relu(x) * self.scale + torch.where(x > 1e4, x, 0)


@pytest.fixture(scope="module")
def gated(judges):
    x = torch.rand(4, 96, 48)
    x[:, :, 0] = 2e4  # an outlier feature that no random input has
    with judges.of(problem_at(nn.Sequential(Gated()), (x,), "Gated")) as judge:
        yield judge


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("x * module.scale + torch.where(x > 1e4, x, 0)", "normal values"),
        ("torch.relu(x) + torch.where(x > 1e4, x, 0)", "normal values"),
        ("torch.relu(x) * module.scale", "real values"),
        ("torch.relu(x) * saved.setdefault(0, module.scale.clone()) + torch.where(x > 1e4, x, 0)", VALUES),
        ("module.forward(x) * (x.shape[1] <= 96)", "sweep"),
        ("module.forward(x).transpose(0, 1).contiguous().transpose(0, 1)", "not contiguous"),
        ("(module.register_forward_hook(lambda *a: None), module.forward(x))[1]", "adds a hook"),
        ("(module.forward(x),)", r"returns tuple\(Tensor\)"),
    ],
)
def test_wrong_kernel_at_a_site(gated, body, reason):
    verdict = gated.judge(kernel(f"saved = {{}}\ndef kernel_fn(module, x): return {body}"))
    assert verdict.correctness == "FAIL"
    assert re.search(reason, verdict.reason), verdict.reason


def test_the_original_is_right_at_that_site(gated):
    verdict = gated.judge(kernel("def kernel_fn(module, x): return module(x)"))
    assert verdict.correctness == "PASS", verdict.reason
