"""Which files the sandbox may see, as a list of mounts. It is an allow-list."""

import contextlib
import fnmatch
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from autokernel_ci.project.accesses import loaded_code, native_libraries
from autokernel_ci.project.git import tracked_files, work_tree_of
from autokernel_ci.project.library import LIBRARY
from autokernel_ci.project.source_folder import SourceFolder
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox.sources import Layout, Mount, tree_of

PATH_VARIABLES = re.compile(
    r"(LD_)?LIBRARY_PATH|CPATH|\w+_INCLUDE_PATH|CUDA_(HOME|PATH|ROOT)|TRITON_\w+_PATH"
)

SYSTEM = ["usr", "lib*", "bin", "sbin", "sys", "nix/store"]
OPT = ["nvidia", "cuda*", "rh", "intel", "hpcx", "amazon", "spack"]  # toolkits; the rest holds applications
NOT_SYSTEM = ["usr/src", "usr/local/src", "usr/local/etc", "usr/local/var"]
ETC = [
    *("ld.so.*", "alternatives", "passwd", "group", "nsswitch.conf", "hosts", "localtime", "os-release"),
    *("locale.alias", "python3*", "nvcc.profile"),
]
NETWORK_ETC = [
    *("resolv.conf", "host.conf", "gai.conf", "services", "protocols", "ca-certificates", "crypto-policies"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "pki/ca-trust", "pki/tls/certs", "pki/tls/cert.pem"),
]
DEVICES = ["null", "zero", "full", "random", "urandom", "nvidia*", "dxg"]
# Root can write to these without any capability. The rest of /proc stays writable: CUDA needs that.
KERNEL_CONTROLS = ["sys", "sysrq-trigger", "irq", "bus", "fs", "driver", "acpi", "scsi", "asound"]
COMPILERS = ["cc", "c++", "gcc", "g++", "clang", "clang++", "nvcc"]
TOOLS = ["ninja", "ld", "as", "ptxas", "cuobjdump", "nvdisasm", "compute-sanitizer", "nvidia-smi"]
PREFIX_PARTS = ["bin", "lib", "lib64", "libexec", "include", "nvvm", "targets", "*-linux-gnu", "pyvenv.cfg"]
# The folders of a Python environment that hold its settings, or other environments and checkouts.
NOT_SOFTWARE = ["etc", "conda-meta", "var", "envs", "pkgs", "src"]
# A folder that is shown whole, such as one in `read-only`, still keeps these to itself at its top.
SECRET_FILES = [
    *(".git", ".git-credentials", ".gitconfig", ".hg", ".svn", ".env*", "*.env", ".netrc", ".pypirc"),
    *(".npmrc", ".condarc", "pip.conf", ".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".config"),
    *(".claude*", ".secrets*", ".credentials*", ".*_history", "gha-creds-*.json", "*.pem", "*.key"),
    *("id_rsa*", "id_ecdsa*", "id_ed25519*", "stored_tokens"),
    *("activate", "activate.csh", "activate.fish", "postactivate"),  # people export keys in these
]
_SECRET_FILE = re.compile("|".join(map(fnmatch.translate, SECRET_FILES)))
# A sandbox has its own version of these, or must have none.
RESERVED = {Path(path) for path in ("/", "/tmp", "/dev", "/dev/shm", "/proc", "/run", "/var", "/etc")}


@dataclass(frozen=True)
class Access:
    """What a program gets, beyond the installed software."""

    scratch: Path
    read_only: Sequence[Path]  # each as a whole, unless it is a SourceFolder
    hidden: Sequence[Path] = ()
    # An agent program has the network, terminals, a home folder at the usual path, and its own login.
    is_agent: bool = False
    writable: Sequence[Path] = ()


@dataclass(frozen=True)
class FileSystem:
    mounts: dict[Path, Mount] = field(default_factory=dict)  # parents first; empty with no isolation
    sources: Collection[Path] = ()
    stage: str = ""  # holds the copied files, until the sandbox's supervisor removes it
    copied: Collection[str] = ()

    def hides(self, path: Path) -> bool:
        """Whether this file or folder is on the machine, and absent from the sandbox."""
        if not self.mounts or not os.path.exists(path):
            return False
        real = path.resolve()
        mount = _mount_over(real, self.mounts)
        if mount.source == os.devnull:
            return True
        if mount.kind in ("read", "write", "device", "proc") or str(real) in self.copied:
            return False
        return not any(real in other.parents for other in self.mounts)


def plan_file_system(program: str, cwd: Path, access: Access, env: Mapping[str, str]) -> FileSystem:
    """The deepest rule for a path wins."""
    links: dict[Path, str] = {}
    scratch = _resolve(access.scratch, links)
    writable = {scratch, *(_resolve(path, links) for path in access.writable)}
    projects, named = _given(access.read_only, links)
    search = {_resolve(path, links) for path in _search_path(env)}
    software = {_resolve(path, links) for path in _software(program, env, projects)}
    software |= {path for path in search if _holds_packages(path)}
    software = {p for p in software if not is_broad(p) and not _holds(p, projects) and not _in(p, [scratch])}
    if planted := [link for link in links if link.is_relative_to(scratch)]:
        raise CannotRun(f"{planted[0]} is a link in the scratch folder, so the sandbox will not follow it.")

    sources = _source_folders(projects, {path for path in search if not _in(path, software | writable)})
    sources = {path for path in sources if not _in(path, named)}
    roots = {path for path in sources if not _in(path.parent, sources)}
    code = {_resolve(path, links) for path in _code_in(search | sources, software | named)}
    files = {path for path in code | named if path.is_file() and _in(path, roots)}
    etc = ETC + NETWORK_ETC * access.is_agent
    system = {
        _resolve(p, links) for p in [*matching("/", SYSTEM), *matching("/opt", OPT), *matching("/etc", etc)]
    }
    whole = {path for path in (system | software | named | code) - files - roots if os.path.exists(path)}
    masked = {Path(os.path.realpath(path)) for path in _private(software | named)} - whole - files - roots
    masked = (masked - RESERVED - writable) | {Path(os.path.realpath(path)) for path in access.hidden}

    shown = [*map(str, files), *map(str, links), *(file for path in sources for file in tracked_files(path))]
    stage = Path(tempfile.mkdtemp(prefix="autokernel-files-"))
    layout = Layout(tree_of(shown), set(map(str, whole | writable)), stage)
    try:
        for root in sorted(roots):
            layout.add(root)
    except BaseException:
        shutil.rmtree(stage, ignore_errors=True)
        raise

    wanted = {path: Mount("read", str(path), str(path)) for path in whole}
    wanted |= {path: Mount("link", str(path), target) for path, target in links.items()}
    wanted |= {path: Mount.mask(str(path)) for path in masked if os.path.exists(path)}
    wanted |= {path: Mount("write", str(path), str(path)) for path in writable}
    plan = {Path(mount.path): mount for mount in (*_own_mounts(), *_agent_mounts() * access.is_agent)}
    plan |= {Path(mount.path): mount for mount in layout.mounts}
    for path, mount in sorted(wanted.items()):
        above = _mount_over(path.parent, plan).kind
        if path in masked:
            needed = above in ("read", "write") or str(path) in layout.copied
        elif mount.kind == "link":
            needed = above not in ("read", "write") and str(path) not in layout.copied
        else:
            needed = mount.kind == "write" or above != "read"
        if needed and (path not in plan or path in access.hidden):
            plan[path] = mount
    file_system = FileSystem(plan, sources, str(stage), layout.copied)
    if file_system.hides(cwd):
        plan[cwd] = Mount("empty", str(cwd))
    return replace(file_system, mounts=dict(sorted(plan.items())))


def home_folder() -> Path:
    return Path(os.path.expanduser("~")).resolve()


def is_broad(path: Path) -> bool:
    """Whether a folder is one that all kinds of things are kept in."""
    home = home_folder()
    return path in RESERVED or path in (home, *home.parents, home / ".local", home / ".cache", Path("/opt"))


def _given(read_only: Sequence[Path], links: dict[Path, str]) -> tuple[set[Path], set[Path]]:
    """The real paths of the source folders, and of the rest."""
    projects: set[Path] = set()
    named: set[Path] = set()
    for path in read_only:
        if not path.exists():
            raise CannotRun(f"The read-only path {path} does not exist.")
        (projects if isinstance(path, SourceFolder) else named).add(real := _resolve(path, links))
        if real in RESERVED:
            raise CannotRun(f"{path} cannot be shown in the sandbox as a whole. Name a folder inside it.")
    return projects, named


def _search_path(env: Mapping[str, str]) -> list[Path]:
    return [
        *(Path(entry) for entry in sys.path if os.path.exists(entry or ".")),
        *_paths(env.get("PYTHONPATH", "")),
    ]


def _holds_packages(entry: Path) -> bool:
    """Whether an entry of the search path is installed software, and not somebody's working folder."""
    if entry.name in ("site-packages", "dist-packages") or entry.is_file():
        return True
    return any(entry.glob("*.dist-info")) and not (entry / ".git").exists()


def _source_folders(projects: set[Path], search: set[Path]) -> set[Path]:
    """The projects' repositories, and the working folders on the search path. Git lists each one once."""
    tops = {work_tree_of(project) or project for project in projects}
    folders = projects | {path for path in tops | search if not is_broad(path)}
    return {path for path in folders if (top := work_tree_of(path)) == path or top not in folders}


def _code_in(folders: set[Path], shown: set[Path]) -> list[Path]:
    """The loaded code in these folders, less what is in the `shown` ones."""
    inside = tuple(f"{path}/" for path in folders - RESERVED)
    inside += tuple(f"{os.path.abspath(entry)}/" for entry in sys.path)  # as spelt, perhaps through a link
    known = tuple(f"{path}/" for path in shown)
    files = (file for file in loaded_code() if file.startswith(inside) and not file.startswith(known))
    return [Path(file) for file in files if os.path.isfile(file)]


def _software(program: str, env: Mapping[str, str], projects: set[Path]) -> Iterator[Path]:
    """The interpreter, this package, the compilers and the libraries."""
    yield from (Path(sys.executable), Path(__file__).parents[1], LIBRARY / "reference")
    for prefix in map(Path, {sys.prefix, sys.base_prefix, sys.exec_prefix, sys.base_exec_prefix}):
        yield from matching(prefix, PREFIX_PARTS)
        if not is_broad(prefix.resolve()) and not _holds(prefix.resolve(), projects):
            parts = matching(prefix, ["[!.]*/"])
            yield from (part for part in parts if part.name not in NOT_SOFTWARE)
    yield from (Path(library).parent for library in native_libraries() if library.startswith("/opt/"))
    for name, value in env.items():
        if PATH_VARIABLES.fullmatch(name):
            yield from _paths(value)
    chosen = [word for name in ("CC", "CXX", "CUDACXX", "CUDAHOSTCXX") for word in env.get(name, "").split()]
    compilers = {*COMPILERS, *chosen}
    for name in {program, *compilers, *TOOLS}:
        if found := shutil.which(name, path=env["PATH"]):
            yield Path(found)
            if name in compilers:
                yield from installation_of(Path(found))


def installation_of(program: Path) -> list[Path]:
    """The folders that were installed with a program, if it is in a `bin` folder."""
    folder = program.resolve().parent
    return matching(folder.parent, PREFIX_PARTS) if folder.name == "bin" else []


def _private(folders: set[Path]) -> Iterator[Path]:
    """What stays hidden even inside a folder that is shown whole."""
    yield from (home_folder(), *_paths(os.environ.get("RUNNER_TEMP", "")), *matching("/", NOT_SYSTEM))
    for folder in folders:
        yield from _secrets_in(folder)


def _in(path: Path, folders: Collection[Path]) -> bool:
    return any(parent in folders for parent in (path, *path.parents))


def _holds(folder: Path, paths: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for path in paths)


def _mount_over(path: Path, plan: Mapping[Path, Mount]) -> Mount:
    return next((plan[parent] for parent in (path, *path.parents) if parent in plan), Mount("empty", "/"))


def _own_mounts() -> Iterator[Mount]:
    yield from (Mount("proc", "/proc"), Mount("empty", "/dev"))
    yield from (Mount("temporary", "/tmp"), Mount("temporary", "/dev/shm"))
    yield from (Mount("read", str(path), str(path)) for path in matching("/proc", KERNEL_CONTROLS))
    yield from (Mount("device", str(path), str(path)) for path in matching("/dev", DEVICES))
    yield Mount("link", "/dev/fd", "/proc/self/fd")
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        yield Mount("link", f"/dev/{name}", f"/proc/self/fd/{number}")


def _agent_mounts() -> list[Mount]:
    terminals = [Mount("link", "/dev/pts", "terminals/pts"), Mount("link", "/dev/ptmx", "pts/ptmx")]
    home = [Mount("temporary", str(home_folder()))] * (home_folder() not in RESERVED)
    return [Mount("terminals", "/dev/terminals"), *terminals, *home]


def _secrets_in(folder: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            special = not (entry.is_file() or entry.is_dir())  # a socket works on a read-only mount
            if special or _SECRET_FILE.match(entry.name) or (entry.name == "token" and entry.is_file()):
                yield Path(entry.path)


def _resolve(path: Path, links: dict[Path, str], depth: int = 0) -> Path:
    """The real path. Every link on the way is added to `links`, for the sandbox to have too."""
    real = Path("/")
    for part in path.absolute().parts[1:]:
        real = real.parent if part == ".." else real / part
        if depth < 40 and os.path.islink(real):
            links[real] = target = os.readlink(real)
            real = _resolve(real.parent / target, links, depth + 1)
    return real


def _paths(value: str) -> list[Path]:
    return [Path(entry) for entry in value.split(os.pathsep) if os.path.exists(entry)]


def matching(folder: Path | str, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in Path(folder).glob(pattern)]
