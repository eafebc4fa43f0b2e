import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from autokernel_ci.runtime.native import BuildError, build, load_native

SOURCE = """
#include <omp.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
using namespace tvm::ffi;

void probe(TensorView out, int64_t count, Optional<TensorView> x, double scale) {
  float* values = static_cast<float*>(out.data_ptr());
  values[0] = VALUE + count + scale * (x.has_value() ? *static_cast<float*>(x.value().data_ptr()) : 0);
  values[1] = omp_get_max_threads();
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(probe, probe);
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOKERNEL_CACHE", str(tmp_path / "a cache"))


def test_calls_eagerly_and_compiled_on_torchs_threads(tmp_path):
    (tmp_path / "kernel.cpp").write_text(SOURCE)
    library = load_native(str(tmp_path / "kernel.py"), VALUE=100)

    def probe(x):
        out = torch.empty(2)
        library.probe(out, 10, x, 0.5)
        return out

    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with ThreadPoolExecutor() as pool:
            assert pool.submit(probe, None).result().tolist() == [110, 3]
        assert probe(torch.nn.Parameter(torch.tensor([0.0, 4.0]))[1:]).tolist() == [112, 3]
    finally:
        torch.set_num_threads(threads)
    compiled = torch.compile(probe, fullgraph=True, backend="aot_eager")
    assert compiled(torch.tensor([4.0]))[0] == 112
    assert compiled(None)[0] == 110


def test_caches_by_content_and_defines(tmp_path):
    first, second = tmp_path / "first.cpp", tmp_path / "second.cpp"
    for source in (first, second):
        source.write_text("int value = VALUE;")
    with ThreadPoolExecutor() as pool:
        (library,) = set(pool.map(lambda source: build(source, {"VALUE": 1}), [first, second, first]))
    built = library.stat().st_mtime_ns
    assert build(first, {"VALUE": True}).stat().st_mtime_ns == built
    assert list(library.parent.iterdir()) == [library]
    assert build(first, {"VALUE": 2}) != library
    first.write_text("int value = -VALUE;")
    assert build(first, {"VALUE": 1}) != library


def test_errors_name_the_cause(tmp_path, monkeypatch):
    launcher = str(tmp_path / "kernel.py")
    with pytest.raises(BuildError, match=r"kernel\.cpp"):
        load_native(launcher)
    (tmp_path / "kernel.cpp").write_text("int value = misspelt;")
    with pytest.raises(BuildError, match=r"kernel\.cpp:1.*misspelt"):
        load_native(launcher)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BuildError, match="set CXX"):
        load_native(launcher)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cuda_starter_builds_for_hopper():
    source = Path(__file__).parent.parent / "cuda" / "rmsnorm.cu"
    assert build(source, {"PER_THREAD": 2, "MAX_THREADS": 512}, cuda_arch="90a").exists()
