"""The environment variables that the sandbox gets, from an allow-list."""

import os
import re
import site
from collections.abc import Mapping, Sequence
from pathlib import Path

VARIABLES = re.compile(
    r"PATH|LANG|LANGUAGE|LC_\w+|TZ|USER|LOGNAME"
    r"|(CUDA|NVIDIA|CUBLAS|CUBLASLT|CUDNN|NVCC|OMP|GOMP|KMP|MKL|OPENBLAS|ONEDNN|DNNL|MALLOC)_\w+"
    r"|PYTHON(PATH|HOME|HASHSEED|UTF8|NOUSERSITE)|VIRTUAL_ENV|CONDA_PREFIX|ATEN_CPU_CAPABILITY"
    r"|TRITON_(INTERPRET|F32_DEFAULT|DEFAULT_FP_FUSION|\w+_PATH)|TVM_FFI_CUDA_ARCH_LIST"
    r"|TORCH_(ALLOW_TF32|BLAS|CUBLAS|CUDA|CUDNN|LINALG|MKLDNN)_\w+|PYTORCH_(\w*ALLOC_CONF|NO_CUDA_\w+)"
    r"|TORCHINDUCTOR_(COMPILE_THREADS|MAX_AUTOTUNE\w*|FREEZING)"
    r"|CC|CXX|CUDACXX|CUDAHOSTCXX|(C|CPP|CXX|LD)FLAGS|MAX_JOBS"
    r"|(LD_)?LIBRARY_PATH|CPATH|(C|CPLUS)_INCLUDE_PATH"
)
SECRET_NAME = re.compile(r"TOKEN|KEY|SECRET|PASSW|PASSPHRASE|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE)
URL_WITH_LOGIN = re.compile(r"://[^/\s]*@")
IN_SCRATCH = {
    "HOME": "home",
    "TMPDIR": "tmp",
    "XDG_CACHE_HOME": "cache",
    "TRITON_CACHE_DIR": "cache/triton",
    "TORCHINDUCTOR_CACHE_DIR": "cache/inductor",
    "CUDA_CACHE_PATH": "cache/cuda",
    "TVM_FFI_CACHE_DIR": "cache/tvm-ffi",
    "AUTOKERNEL_CACHE": "cache/autokernel",
}


def settings(variables: Mapping[str, str]) -> dict[str, str]:
    """Those of `variables` that configure Python, torch or a compiler, and hold no secret."""
    env = {
        name: value
        for name, value in variables.items()
        if VARIABLES.fullmatch(name) and not SECRET_NAME.search(name) and not URL_WITH_LOGIN.search(value)
    }
    env.setdefault("PATH", os.defpath)
    if env.get("PYTHONPATH"):
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, env["PYTHONPATH"].split(os.pathsep)))
    if site.ENABLE_USER_SITE:
        env["PYTHONUSERBASE"] = site.getuserbase()
    return env


def environment(scratch: Path, read_only: Sequence[Path], extra: Mapping[str, str]) -> dict[str, str]:
    """The sandbox's variables. Creates the folders in `scratch` that they point to."""
    env = settings(os.environ)
    for name, folder in IN_SCRATCH.items():
        env[name] = str(scratch / folder)
        _make_folder(scratch, folder)
    env["HF_HUB_OFFLINE"] = "1"
    for name, cache in _download_caches().items():
        real = cache.resolve()
        if any(real.is_relative_to(p.resolve()) or p.resolve().is_relative_to(real) for p in read_only):
            env[name] = str(real)
    return env | dict(extra)


def _make_folder(scratch: Path, relative: str) -> None:
    """Never follows a link, which an earlier sandbox may have left there."""
    folder = scratch
    for part in relative.split("/"):
        folder /= part
        if folder.is_symlink() or folder.is_file():
            folder.unlink()
        folder.mkdir(exist_ok=True)


def _download_caches() -> dict[str, Path]:
    """Where libraries keep downloads outside the sandbox. With a new HOME they would look elsewhere."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    hub = Path(os.environ.get("HF_HOME") or cache / "huggingface") / "hub"
    defaults = {"HF_HUB_CACHE": hub, "TORCH_HOME": cache / "torch"}
    return {name: Path(os.environ.get(name) or default) for name, default in defaults.items()}


def download_folders() -> list[Path]:
    """Where a factory that ran outside the sandbox left its weights. Tokens are kept elsewhere."""
    caches = _download_caches()
    return [caches["HF_HUB_CACHE"], caches["TORCH_HOME"] / "hub"]
