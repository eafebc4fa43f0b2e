"""What an author is told of the hardware: the compiler's figures, the PTX, and where the time goes."""

import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
from judging import PLAIN, kernel

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.inspection import counters
from autokernel_ci.judge.inspection.occupancy import Multiprocessor
from autokernel_ci.judge.inspection.ptx import MAX_CHARACTERS, kernels_in, ptx_report
from autokernel_ci.judge.inspection.resources import compiled_resources, cuda_lines, read_ptxas, triton_line
from autokernel_ci.project.library import LIBRARY
from autokernel_ci.runtime.native import build, compiler_output
from autokernel_ci.runtime.native_library import Library
from autokernel_ci.sandbox.errors import OutOfTime

FIXTURES = Path(__file__).parent / "hardware"
H100 = Multiprocessor((9, 0), 64, 228 * 1024)
L4 = Multiprocessor((8, 9), 48, 100 * 1024)


@pytest.mark.parametrize(
    ("sm", "registers", "shared", "warps", "share", "limit"),
    [
        (H100, 32, 0, 8, 1, ""),
        (H100, 33, 0, 8, 0.75, "registers"),
        (H100, 48, 0, 2, 40 / 64, "registers"),  # 42 warps would fit if registers were one pool
        (H100, 16, 0, 1, 0.5, "the block size"),
        (H100, 32, 113 * 1024, 4, 8 / 64, "shared memory"),
        (H100, 32, 114 * 1024, 4, 4 / 64, "shared memory"),  # the driver takes 1 KiB of each block
        (H100, 255, 192 * 1024, 8, 8 / 64, "registers and shared memory"),
        (L4, 32, 0, 32, 32 / 48, "the block size"),
    ],
)
def test_occupancy(sm, registers, shared, warps, share, limit):
    assert sm.occupancy(registers, shared, warps) == (share, limit)


def test_a_triton_kernel_s_line():
    metadata = SimpleNamespace(num_warps=4, shared=96 * 1024)
    assert triton_line(SimpleNamespace(name="tile", n_regs=128, n_spills=6, metadata=metadata), H100) == (
        "tile: 128 registers, 24 B of spills or stack a thread, 96 KiB shared, 4 warps, "
        "occupancy 12% (limited by shared memory)"
    )


def test_a_cpu_has_no_figures():
    assert compiled_resources(ModuleType("kernel"), torch.device("cpu")) == []


def test_ptxas_s_report_gives_a_line_for_each_template():
    lines = cuda_lines(read_ptxas((FIXTURES / "ptxas.txt").read_text()), H100)
    found = {re.match(r"\w+", line)[0]: line for line in lines}
    assert found.keys() == {"copy", "conflicted", "spilling"} and not any("; " in line for line in lines)
    assert re.match(r"copy \(2 instantiations\): .* registers, no spills, 0 B static", found["copy"])
    assert "4096 B static shared" in found["conflicted"] and "block size" in found["conflicted"]
    assert re.search(r"32 registers, \d+ B of spills", found["spilling"])


@pytest.mark.usefixtures("needs_nvcc")
def test_a_cuda_build_keeps_the_compiler_s_output(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOKERNEL_CACHE", str(tmp_path))
    library = Library(build(FIXTURES / "kernels.cu", {}, cuda_arch="90a"))
    kernels = kernels_in(compiler_output(library, ".ptx"))
    assert {usage.name for usage in read_ptxas(compiler_output(library, ".ptxas"))} == kernels.keys()
    assert re.search(r"copy<1>: .*\n  global loads: 1 × 4 B; stores: 1 × 4 B", ptx_report(kernels))


def print_ptx_for_hopper():
    import triton
    import triton.language as tl
    from starter_checks import ROOT
    from triton_modes import compile_instead_of_launching

    from autokernel_ci.runtime.kernel_file import load_kernel

    @triton.jit
    def matmul_kernel(a, b, out):
        tile = tl.arange(0, 128)[:, None] * 256 + tl.arange(0, 128)
        tl.store(out + tile, tl.dot(tl.load(a + tile), tl.load(b + tile)))

    compiled, x = compile_instead_of_launching(), torch.ones(256, 256, dtype=torch.bfloat16)
    load_kernel(ROOT / "kernels" / "rmsnorm.py", {}).kernel_fn(x, x[0])
    matmul_kernel[(1,)](x, x, x)
    print(*(kernel.asm["ptx"] for kernel in compiled))


def test_triton_s_ptx_is_summarised_and_cut(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    ptx = subprocess.run([sys.executable, __file__], capture_output=True, text=True, check=True).stdout
    report = ptx_report(kernels_in(ptx))
    norm, product = report.partition("\n\n")[0].split("matmul_kernel")
    assert re.search(r"global loads: \d+ × 16 B.*; stores: \d+ × 16 B", norm) and "no tensor cores" in norm
    assert f"wgmma {ptx.count('wgmma.mma_async')}," in product and "no TMA" in product
    assert "lines left out" in report and len(report) < MAX_CHARACTERS + 100
    assert ".loc\t" in ptx and not re.search(r"\.loc\b|\.file|debug|//", report)


def test_counters_name_each_planted_fault():
    report = counters.counters_report((FIXTURES / "ncu.csv").read_text())
    assert re.findall(r"(.*): .* µs.*Bottleneck: (.*)\.", report) == [
        ("copy<1>", "DRAM bandwidth"),
        ("copy<8>", "uncoalesced loads and stores, which waste DRAM bandwidth"),
        ("conflicted", "bank conflicts in shared memory"),
        ("spilling", "too few blocks to fill the device"),
    ]
    assert "217.6 µs" in report and "loads 32.0 sectors a request, 12% of their bytes used" in report
    assert "warps wait for: global memory 88%" in report and "bank conflicts in 97%" in report


def test_counters_that_a_card_lacks_are_marked():
    output = re.sub(r'"[\d.,]+"$', '"n/a"', (FIXTURES / "ncu.csv").read_text(), flags=re.MULTILINE)
    report = counters.counters_report(output)
    assert "DRAM n/a" in report and "Bottleneck: unknown" in report and "nan" not in report


def test_a_missing_or_refused_ncu_gets_one_line_with_the_fix(monkeypatch):
    refused = counters.counters_report("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission")
    assert "NVreg_RestrictProfilingToAdminUsers=0" in refused
    broken = counters.counters_report("==PROF== Connected\n==ERROR== Failed to initialize the profiler\n")
    assert "(Failed to initialize the profiler)" in broken
    monkeypatch.setattr(shutil, "which", lambda name: None)
    missing = counters.measure(["true"], {})
    assert "Install Nsight Compute" in missing and "\n" not in refused + broken + missing


def test_the_kernels_view_on_a_cpu(judges):
    report = judges["softmax"].inspect(kernel(PLAIN["softmax"]), "kernels")
    candidate, original = report.split("The original: ")
    assert re.search(r"\d+% +1× aten::exp\n", candidate) and "softmax" in original
    assert len(report.splitlines()) <= 28


@pytest.mark.parametrize(
    ("source", "what", "answer"),
    [
        ("def kernel_fn(x): return misspelt", "kernels", "NameError.*misspelt"),
        ("def kernel_fn(x) return x", "kernels", "CRASH: SyntaxError"),
        ("def kernel_fn(x): os._exit(3)", "kernels", "CRASH: .*status 3"),
        ("def kernel_fn(x): return x\ndef supports(x): return False", "kernels", "declines"),
        ("import triton\njit = triton.jit\ndef kernel_fn(x): return x", "kernels", "interpreter"),
        ("def kernel_fn(x): return x", "counters", "needs a GPU"),
    ],
)
def test_what_cannot_be_inspected_gets_a_reason(judges, source, what, answer):
    assert re.search(answer, judges["softmax"].inspect(kernel(source), what))


def test_the_deadline_ends_an_inspection(judges):
    with pytest.raises(OutOfTime):
        judges["softmax"].inspect(kernel("def kernel_fn(x): time.sleep(60)"), "kernels", time.monotonic() + 1)


def inspected(judges, folder, what):
    return judges["rmsnorm"].inspect(Candidate.read(LIBRARY / folder / "rmsnorm.py"), what)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("folder", "figures"), [("kernels", r"\d+ warps, occupancy \d+%"), ("cuda", "instantiations.*unknown")]
)
def test_a_verdict_has_one_line_for_one_kernel(gpu_judges, folder, figures):
    verdict = gpu_judges["rmsnorm"].judge(Candidate.read(LIBRARY / folder / "rmsnorm.py"))
    (line,) = verdict.resources
    assert re.match("(rms)?norm_kernel", line) and re.search(figures, line)


@pytest.mark.gpu
@pytest.mark.parametrize("folder", ["kernels", "cuda"])
def test_the_kernels_view_on_a_gpu(gpu_judges, folder):
    candidate, original = inspected(gpu_judges, folder, "kernels").split("The original: ")
    assert re.search(r"100% +1× (rms)?norm_kernel", candidate) and "elementwise_kernel" in original


@pytest.mark.gpu
@pytest.mark.parametrize("folder", ["kernels", "cuda"])
def test_the_ptx_view_shows_only_what_ran(gpu_judges, folder):
    report = inspected(gpu_judges, folder, "ptx")
    assert report.count(".entry") == 1 and re.search(r"global loads: \d+ × 16 B", report)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("ncu"), reason="needs ncu")
def test_the_counters_view_names_the_bottleneck(gpu_judges):
    report = inspected(gpu_judges, "kernels", "counters")
    if "NVreg_RestrictProfilingToAdminUsers" in report:
        pytest.skip("the driver keeps its counters for administrators")
    assert re.findall("Bottleneck: (.*)", report) == ["DRAM bandwidth."]


if __name__ == "__main__":
    print_ptx_for_hopper()
