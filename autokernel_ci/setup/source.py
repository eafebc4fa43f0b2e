"""Where workflows install the package from. It is not on PyPI, where its name could be a stranger's."""

import json
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from urllib.parse import unquote, urlsplit

from autokernel_ci.project.git import Repository
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.setup.requirements import PACKAGE

_SCP = re.compile(r"(?P<login>[\w.-]+@)(?P<host>[\w.-]+):(?P<path>.+)")
_FORMS = "a git URL, such as git+https://HOST/OWNER/REPOSITORY@COMMIT, or a path"


def given_source(text: str, top: Path) -> str:
    """`text` as pip reads it in a checkout of the repository at `top`."""
    text = text.strip()
    if "://" in text or _SCP.fullmatch(text):
        url = _pip_url(text)
        if url != _without_login(url):
            raise CannotRun("--source holds a login or a query, which would be committed. Give the plain URL")
        return url
    path = Path(text).expanduser()
    with suppress(OSError):
        if text and (path.is_absolute() or (path / "pyproject.toml").is_file() or path.is_file()):
            return _path(path, top)
    raise CannotRun(f"--source must be {_FORMS}; there is no package at {text!r:.200}")


def installed_source(top: Path) -> str:
    """Where this installation came from, as pip recorded it."""
    origin = {}
    with suppress(PackageNotFoundError, ValueError):
        origin = json.loads(distribution(PACKAGE).read_text("direct_url.json") or "{}")
    url, git = origin.get("url", ""), origin.get("vcs_info")
    if not url:
        raise CannotRun(f"pip kept no record of where {PACKAGE} came from. Pass --source, with {_FORMS}")
    inside = f"#subdirectory={origin['subdirectory']}" if origin.get("subdirectory") else ""
    if git:
        return f"{_without_login('git+' + url)}@{git['commit_id']}{inside}"
    if not url.startswith("file:"):
        return _without_login(url) + inside
    path = Path(unquote(urlsplit(url).path))
    return _upstream(path, top) or _path(path, top)


def concern(source: str) -> str:
    """Why a runner may be unable to install from `source`; empty if there is no such reason."""
    if source.startswith(("/", "file:", "git+file:")):
        return f"{source} is outside the repository, so GitHub's own runners cannot install from it"
    if source.startswith("git+ssh:"):
        return f"{source} needs an SSH key, which GitHub's own runners lack"
    return ""


def _path(path: Path, top: Path) -> str:
    path = path.resolve()
    return f"./{path.relative_to(top)}".removesuffix("/.") if path.is_relative_to(top) else str(path)


def _upstream(folder: Path, top: Path) -> str | None:
    """For a clone outside the repository: its origin, at the newest commit here that origin has."""
    with suppress(CannotRun):
        clone = Repository.open(folder)
        if clone.top != folder.resolve() or clone.top == top:
            return None
        remote = clone.git("config", "--get", "remote.origin.url")
        if "://" not in remote and not _SCP.fullmatch(remote):
            return None
        pushed = clone.git("for-each-ref", "--format=%(objectname)", "refs/remotes/origin").split()
        if pushed:
            return f"{_without_login(_pip_url(remote))}@{clone.git('merge-base', 'HEAD', *pushed)}"
    return None


def _pip_url(url: str) -> str:
    if "://" not in url and (scp := _SCP.fullmatch(url)):
        url = f"ssh://{scp['login']}{scp['host']}/{scp['path'].lstrip('/')}"
    if not re.match(r"(git\+)?(https?|ssh|file)://\S+$", url):
        raise CannotRun(f"--source must be {_FORMS}")
    archive = re.search(r"\.(whl|zip|tar\.gz)($|[#?])", url)
    return url if archive or url.startswith(("git+", "file:")) else f"git+{url}"


def _without_login(url: str) -> str:
    """The user of an SSH address stays: it is no secret, and the address needs it."""
    url = re.sub(r"\?[^#]*", "", url)
    if re.match(r"git\+ssh://[\w.-]+@[^@/]+/", url):
        return url
    return re.sub(r"://[^/]*@", "://", url, count=1)
