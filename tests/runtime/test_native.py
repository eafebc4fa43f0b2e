from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from autokernel_ci.judge.candidate import MAX_BYTES, Candidate, write_folder
from autokernel_ci.runtime.errors import CannotRun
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


def test_inductor_calls_a_library_without_the_dispatcher(tmp_path):
    (tmp_path / "kernel.cpp").write_text(SOURCE)
    library = load_native(str(tmp_path / "kernel.py"), VALUE=100)

    @torch.compile(fullgraph=True, dynamic=True)
    def probe(x):
        out = torch.empty(2)
        library.probe(out, len(x), x, 0.5)
        return out

    assert probe(torch.full([3], 4.0))[0] == 105
    with torch.autograd.profiler.profile() as profile:
        assert probe(torch.full([7], 2.0))[0] == 108
    names = {event.name for event in profile.function_events}
    assert "aten::full" in names and "autokernel_ci::native" not in names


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


def test_headers_beside_a_source_are_part_of_it(tmp_path):
    source = tmp_path / "kernel.cpp"
    (tmp_path / "kernel.py").write_text("")
    source.write_bytes(b'#include "a.h"\r\n#include "b.h"\r\nint value = A + B;\r\n')
    (tmp_path / "a.h").write_bytes(b'\xef\xbb\xbf#pragma once\r\n#include "b.h"\r\nconst int A = B;')
    (tmp_path / "b.h").write_text('#pragma once\n#include "a.h"\nconst int B = 1;\n')
    library = build(source, {})
    shipped = write_folder(tmp_path / "shipped", Candidate.read(source).files)
    assert sorted(path.name for path in shipped.iterdir()) == ["kernel.cpp", "kernel.py"]
    assert build(shipped / "kernel.cpp", {}) == library
    (tmp_path / "b.h").write_text("const int B = 2;\n")
    assert build(source, {}) != library


def test_only_plain_headers_of_the_same_folder_are_inlined(tmp_path):
    (tmp_path / "private.h").write_text("private")
    text = b'#include "../private.h"\n#include "link.h"\n#include "missing.h"\n'
    folder = write_folder(tmp_path / "kernel", {"kernel.py": b"", "kernel.cu": text})
    (folder / "link.h").symlink_to(tmp_path / "private.h")
    assert Candidate.read(folder / "kernel.py").files["kernel.cu"] == text
    (folder / "missing.h").write_bytes(b"x" * MAX_BYTES)
    with pytest.raises(CannotRun, match="larger than 1 MiB"):
        Candidate.read(folder / "kernel.py")
