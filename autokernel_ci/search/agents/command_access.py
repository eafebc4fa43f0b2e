"""What the `command` agent's program gets in its sandbox: its own code, its own login, and the project."""

import fnmatch
import glob
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from autokernel_ci.project.config import SCRATCH, Project, configured_path
from autokernel_ci.sandbox.environment import SECRET_NAME, settings
from autokernel_ci.sandbox.mounts import Access, home_folder, installation_of, matching
from autokernel_ci.sandbox.redaction import redact, small_text

GITHUB_TOKENS = (
    *("GITHUB_TOKEN", "GH_TOKEN", "GITHUB_ENTERPRISE_TOKEN", "GH_ENTERPRISE_TOKEN"),
    *("ACTIONS_RUNTIME_TOKEN", "ACTIONS_ID_TOKEN_REQUEST_TOKEN"),
)
VARIABLES = [
    *("HOME", "SHELL", "TERM", "COLORTERM", "NO_COLOR", "CI", "XDG_*_HOME", "NODE_PATH", "NODE_OPTIONS"),
    *("*_PROXY", "*_proxy", "SSL_CERT_*", "*_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "AGENT_*", "LLM_*"),
    *("ANTHROPIC_*", "OPENAI_*", "AZURE_OPENAI_*", "GEMINI_*", "GOOGLE_API_KEY", "OPENROUTER_*", "OLLAMA_*"),
]
# Only these get their logins, even from a script. Any other name could lead to ~/.aws or ~/.config/gh.
KNOWN_AGENTS = {"claude", "codex", "gemini", "aider", "opencode", "copilot", "cursor-agent", "goose", "qwen"}
LOGIN_PLACES = {
    "XDG_CONFIG_HOME": ".config",
    "XDG_DATA_HOME": ".local/share",
    "XDG_STATE_HOME": ".local/state",
    "XDG_CACHE_HOME": ".cache",
}
TRANSCRIPTS = (".jsonl", ".log", ".md")  # these quote kernels, in which `key` is a tensor
_LOGIN_VALUE = re.compile(
    rf"""(?:{SECRET_NAME.pattern})\w*["']?\s*[:=]\s*["']?([^\s"',()\[\]]+)(?=["',]|\s*$)|\A\s*(\S+)\s*\Z""",
    re.IGNORECASE | re.MULTILINE,
)


class AgentAccess:
    """Create it before any workload is loaded: a factory may read a `.env` file into the environment."""

    def __init__(self, project: Project, argv: Sequence[str]) -> None:
        self.project, self._variables = project, dict(os.environ)
        files = [Path(word) for word in argv if os.path.isabs(word) and os.path.isfile(word)]
        scripts = [small_text(file) for file in files if file.suffix in ("", ".sh", ".bash", ".py", ".js")]
        words = set(re.findall(r"[\w./+-]+", " ".join([*argv, *scripts])))
        programs = [Path(found) for word in words if (found := shutil.which(word)) and os.path.isabs(found)]
        self._software = [*files, *(path for program in programs for path in self._needed_by(program))]
        self._names = KNOWN_AGENTS & {Path(word).name for word in words}

    def access(self, folder: Path) -> Access:
        staged = self.project.folder / SCRATCH
        shown = [path for path in self.project.visible() if not path.is_relative_to(staged)]
        return Access(folder, [*shown, *self._software], is_agent=True, writable=self._own_paths())

    def environment(self, folder: Path) -> dict[str, str]:
        own = [re.sub(r"\W", "_", name.upper()) + "_*" for name in self._names]
        patterns = [*VARIABLES, *own, *self.project.config.agent_env]
        given = settings(self._variables) | {
            name: value
            for name, value in self._variables.items()
            if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
        }
        tokens = {self._variables.get(name, "").strip() for name in GITHUB_TOKENS} - {""}
        kept = {name: value for name, value in given.items() if value.strip() not in tokens}
        return kept | {"PWD": str(folder), "AUTOKERNEL_PROJECT": str(self.project.folder)}

    def redact(self, text: str) -> str:
        """The program holds its login, and what it writes may end in a log or on a branch."""
        own = self._own_paths()  # read afresh, since the program may renew a token
        files = [
            file
            for path in own
            for file in (path, *path.glob("*"))
            if file.is_file() and file.suffix not in TRANSCRIPTS
        ]
        values = [match[1] or match[2] for file in files for match in _LOGIN_VALUE.finditer(small_text(file))]
        listed = self.project.config.agent_env
        values += [self._variables[name] for name in listed if name in self._variables]
        return redact(text, values)

    def _own_paths(self) -> list[Path]:
        """Where the program keeps its login and its state."""
        home, project = home_folder(), self.project
        paths = [configured_path(project.folder, name) for name in project.config.agent_paths]
        for name in self._names:
            paths += [home / f".{name}", *matching(home, [f".{glob.escape(name)}.*"])]
            paths += [
                Path(self._variables.get(key) or home / usual, name) for key, usual in LOGIN_PLACES.items()
            ]
            for variable in f"{name.upper()}_HOME", f"{name.upper()}_CONFIG_DIR":
                paths += map(Path, filter(os.path.isabs, [self._variables.get(variable, "")]))
        return [path for path in paths if path.exists()]

    def _needed_by(self, program: Path) -> Iterator[Path]:
        """The program, what was installed with it, and the interpreter on its `#!` line."""
        yield program
        real = program.resolve()
        prefix = real.parent.parent
        is_private = prefix == home_folder() or prefix.is_relative_to(self.project.folder)
        is_private |= self.project.folder.is_relative_to(prefix)
        if not is_private or (prefix / "pyvenv.cfg").exists():
            yield from installation_of(real)
        yield from [folder for folder in real.parents if folder.name == "node_modules"][-1:]
        first_line = small_text(real).partition("\n")[0]
        for word in first_line[2:].split() if first_line.startswith("#!") else ():
            if (found := shutil.which(word)) and Path(found).resolve() != real:
                yield from self._needed_by(Path(found))
