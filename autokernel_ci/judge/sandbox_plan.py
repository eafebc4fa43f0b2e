"""What a box may see: its environment and its mount plan. Both are allow-lists."""

import contextlib
import fnmatch
import os
import re
import shutil
import site
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from autokernel_ci.runtime.errors import CannotRun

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
PATH_VARIABLES = re.compile(
    r"PYTHONPATH|(LD_)?LIBRARY_PATH|CPATH|\w+_INCLUDE_PATH|CUDA_(HOME|PATH|ROOT)|TRITON_\w+_PATH"
)

SYSTEM = ["usr", "lib*", "bin", "sbin", "opt", "sys", "nix/store"]
ETC = [
    *("ld.so.*", "alternatives", "passwd", "group", "nsswitch.conf", "hosts", "localtime", "os-release"),
    *("locale.alias", "python3*", "nvcc.profile"),
]
DEVICES = ["null", "zero", "full", "random", "urandom", "nvidia*", "dxg"]
# Root can write to these without any capability. The rest of /proc stays writable: CUDA needs that.
KERNEL_CONTROLS = ["sys", "sysrq-trigger", "irq", "bus", "fs", "driver", "acpi", "scsi", "asound"]
COMPILERS = ["cc", "c++", "gcc", "g++", "clang", "clang++", "nvcc"]
TOOLS = ["ninja", "ld", "as", "ptxas", "cuobjdump", "nvdisasm", "compute-sanitizer", "nvidia-smi"]
PREFIX_PARTS = ["bin", "lib", "lib64", "libexec", "include", "nvvm", "targets", "*-linux-gnu", "pyvenv.cfg"]
SECRET_FILES = [
    *(".git", ".git-credentials", ".gitconfig", ".hg", ".svn", ".env*", "*.env", ".netrc", ".pypirc"),
    *(".npmrc", ".condarc", "pip.conf", ".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".config"),
    *(".claude*", ".secrets*", ".credentials*", ".*_history", "gha-creds-*.json", "*.pem", "*.key"),
    *("id_rsa*", "id_ecdsa*", "id_ed25519*", "stored_tokens"),
]
_SECRET_FILE = re.compile("|".join(map(fnmatch.translate, SECRET_FILES)))
# A box has its own version of these, or must have none.
RESERVED = {Path(path) for path in ("/", "/tmp", "/dev", "/dev/shm", "/proc", "/run", "/var", "/etc")}


class Mount(NamedTuple):
    """One step of a plan. An "empty" folder is read-only, a "temporary" one writable."""

    kind: Literal["read", "write", "device", "link", "empty", "temporary", "proc"]
    path: str
    source: str = ""


def environment(scratch: Path, read_only: Sequence[Path], extra: Mapping[str, str]) -> dict[str, str]:
    """The box's variables. Creates the folders in `scratch` that they point to."""
    env = {
        name: value
        for name, value in os.environ.items()
        if VARIABLES.fullmatch(name) and not SECRET_NAME.search(name) and not URL_WITH_LOGIN.search(value)
    }
    env.setdefault("PATH", os.defpath)
    if env.get("PYTHONPATH"):
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, env["PYTHONPATH"].split(os.pathsep)))
    if site.ENABLE_USER_SITE:
        env["PYTHONUSERBASE"] = site.getuserbase()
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
    """Never follows a link, which an earlier box may have left there."""
    folder = scratch
    for part in relative.split("/"):
        folder /= part
        if folder.is_symlink() or folder.is_file():
            folder.unlink()
        folder.mkdir(exist_ok=True)


def _download_caches() -> dict[str, Path]:
    """Where libraries keep downloads outside the box. With a new HOME they would look elsewhere."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    hub = Path(os.environ.get("HF_HOME") or cache / "huggingface") / "hub"
    defaults = {"HF_HUB_CACHE": hub, "TORCH_HOME": cache / "torch"}
    return {name: Path(os.environ.get(name) or default) for name, default in defaults.items()}


def download_folders() -> list[Path]:
    """Where a factory that ran outside the box left its weights. Tokens are kept elsewhere."""
    caches = _download_caches()
    return [caches["HF_HUB_CACHE"], caches["TORCH_HOME"] / "hub"]


def mount_plan(
    program: str,
    cwd: Path,
    scratch: Path,
    read_only: Sequence[Path],
    hidden: Sequence[Path],
    env: Mapping[str, str],
) -> list[Mount]:
    """The steps that build the box's file system, parents first. The deepest rule for a path wins."""
    links: dict[Path, str] = {}
    scratch = _resolve(scratch, links)
    home = Path(os.path.expanduser("~")).resolve()
    broad = {*RESERVED, home, *home.parents, home / ".local", home / ".cache"}

    system = {_resolve(path, links) for path in [*_glob("/", SYSTEM), *_glob("/etc", ETC)]}
    folders = {_resolve(path, links) for path in _needed(program, env, broad)} - broad
    folders = {path for path in folders if not path.is_relative_to(scratch)}
    for path in read_only:
        if not path.exists():
            raise CannotRun(f"The read-only path {path} does not exist.")
        folders.add(real := _resolve(path, links))
        if real in RESERVED:
            raise CannotRun(f"{path} cannot be shown in the sandbox as a whole. Name a folder inside it.")
    if planted := [link for link in links if link.is_relative_to(scratch)]:
        raise CannotRun(f"{planted[0]} is a link in the scratch folder, so the sandbox will not follow it.")
    visible = system | folders

    private = [home, *_paths(os.environ.get("RUNNER_TEMP", ""))]
    # A project under /opt or /usr is visible with its parents, the repository's root among them.
    around = {folder for path in (cwd, *read_only) for folder in (path.resolve(), *path.resolve().parents)}
    around = {folder for folder in around if not visible.isdisjoint(folder.parents)}
    private += [path for folder in {*folders, *around, *_glob("/opt", ["*"])} for path in _secrets_in(folder)]
    masked = {Path(os.path.realpath(path)) for path in private} - visible - RESERVED
    masked |= {Path(os.path.realpath(path)) for path in hidden}

    wanted = {path: Mount("read", str(path), str(path)) for path in visible if os.path.exists(path)}
    wanted |= {path: Mount("link", str(path), target) for path, target in links.items()}
    for path in filter(os.path.exists, masked):
        wanted[path] = Mount("empty", str(path)) if path.is_dir() else Mount("read", str(path), os.devnull)
    wanted[scratch] = Mount("write", str(scratch), str(scratch))

    plan = {Path(mount.path): mount for mount in _own_mounts()}
    for path, mount in sorted(wanted.items()):
        above = _kind_above(path, plan)
        if mount.kind == "write":
            needed = True
        elif path in masked:
            needed = above in ("read", "write")
        else:
            needed = above != "read"
        if needed:
            plan.setdefault(path, mount)
    if _kind_above(cwd, plan) not in ("read", "write") and not any(p.is_relative_to(cwd) for p in plan):
        plan[cwd] = Mount("empty", str(cwd))
    return [mount for _, mount in sorted(plan.items())]


def _kind_above(path: Path, plan: Mapping[Path, Mount]) -> str:
    return next((plan[parent].kind for parent in path.parents if parent in plan), "empty")


def _own_mounts() -> Iterator[Mount]:
    yield from (Mount("proc", "/proc"), Mount("empty", "/dev"))
    yield from (Mount("temporary", "/tmp"), Mount("temporary", "/dev/shm"))
    yield from (Mount("read", str(path), str(path)) for path in _glob("/proc", KERNEL_CONTROLS))
    yield from (Mount("device", str(path), str(path)) for path in _glob("/dev", DEVICES))
    yield Mount("link", "/dev/fd", "/proc/self/fd")
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        yield Mount("link", f"/dev/{name}", f"/proc/self/fd/{number}")


def _needed(program: str, env: Mapping[str, str], broad: set[Path]) -> Iterator[Path]:
    """The interpreter, what it imports, and the compilers."""
    yield from (Path(sys.executable), Path(__file__).parents[1])
    for prefix in map(Path, {sys.prefix, sys.base_prefix, sys.exec_prefix, sys.base_exec_prefix}):
        yield from _glob(prefix, PREFIX_PARTS) if prefix.resolve() in broad else [prefix]
    yield from (Path(entry) for entry in sys.path if os.path.exists(entry or "."))
    for name, value in env.items():
        if PATH_VARIABLES.fullmatch(name):
            yield from _paths(value)
    chosen = [word for name in ("CC", "CXX", "CUDACXX", "CUDAHOSTCXX") for word in env.get(name, "").split()]
    compilers = {*COMPILERS, *chosen}
    for name in {program, *compilers, *TOOLS}:
        if found := shutil.which(name, path=env["PATH"]):
            yield Path(found)
            folder = Path(found).resolve().parent
            if name in compilers and folder.name == "bin" and folder != Path("/usr/bin"):
                yield from _glob(folder.parent, PREFIX_PARTS)


def _secrets_in(folder: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            special = not (entry.is_file() or entry.is_dir())  # a socket works on a read-only mount
            if special or _SECRET_FILE.match(entry.name) or (entry.name == "token" and entry.is_file()):
                yield Path(entry.path)


def _resolve(path: Path, links: dict[Path, str], depth: int = 0) -> Path:
    """The real path. Every link on the way is added to `links`, for the box to have too."""
    real = Path("/")
    for part in path.absolute().parts[1:]:
        real = real.parent if part == ".." else real / part
        if depth < 40 and os.path.islink(real):
            links[real] = target = os.readlink(real)
            real = _resolve(real.parent / target, links, depth + 1)
    return real


def _paths(value: str) -> list[Path]:
    return [Path(entry) for entry in value.split(os.pathsep) if os.path.exists(entry)]


def _glob(folder: Path | str, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in Path(folder).glob(pattern)]
