"""The tools of the `claude` agent. Its kernel is held in memory, and only the judge ever runs it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from anthropic.types import ToolParam, ToolResultBlockParam, ToolUseBlock
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from autokernel_ci.judge.candidate import MAX_BYTES
from autokernel_ci.judge.inspection.inspector import VIEWS
from autokernel_ci.runtime.kernel_file import KERNEL_FILE
from autokernel_ci.search.agents.workbench import Workbench

MAX_RESULT = 30_000  # characters
FileName = Literal["kernel.py", "kernel.cu", "kernel.cpp"]
Files = dict[str, bytes]


class BadInput(Exception):
    """What is wrong with a tool call, for the model to read."""


class Tool(BaseModel):
    """A subclass's docstring and fields are what the model sees."""

    model_config = ConfigDict(extra="forbid", strict=True)

    def run(self, workbench: Workbench, files: Files) -> str:
        raise NotImplementedError


class WriteFile(Tool):
    """Write a whole file. kernel.cu and kernel.cpp replace each other, and empty content removes either."""

    name: FileName
    content: str

    def run(self, workbench: Workbench, files: Files) -> str:
        content = self.content.encode()
        if len(content) > MAX_BYTES:
            raise BadInput(f"A file may hold at most {MAX_BYTES >> 20} MiB.")
        if self.name == KERNEL_FILE and not content.strip():
            raise BadInput(f"{KERNEL_FILE} cannot be empty.")
        if not content.strip():
            files.pop(self.name, None)
        else:
            if self.name != KERNEL_FILE:
                for native in files.keys() - {KERNEL_FILE}:
                    del files[native]
            files[self.name] = content
        return f"Done. Your kernel is {' and '.join(files)}."


class EditFile(Tool):
    """Replace `old`, which must occur exactly once in the file, with `new`."""

    name: FileName
    old: str = Field(min_length=1)
    new: str

    def run(self, workbench: Workbench, files: Files) -> str:
        if self.name not in files:
            raise BadInput(f"There is no {self.name}. Your kernel is {' and '.join(files)}.")
        text = files[self.name].decode(errors="replace")
        if (count := text.count(self.old)) != 1:
            raise BadInput(f"`old` occurs {count} times in {self.name}, and must occur exactly once.")
        return WriteFile(name=self.name, content=text.replace(self.old, self.new)).run(workbench, files)


class RestoreBest(Tool):
    """Replace your files with the best kernel so far, with its tuned values written in, and show them."""

    def run(self, workbench: Workbench, files: Files) -> str:
        files.clear()
        files.update(workbench.best_files())
        return listing(files)


class RunExperiment(Tool):
    """Have the judge check and time your files as they are now. It keeps them if they beat the best."""

    description: str = Field(min_length=1, description="The idea in one line, for the pull request.")

    def run(self, workbench: Workbench, files: Files) -> str:
        return workbench.experiment(files, self.description)


class ProfileKernel(Tool):
    """Take a closer look at your files as they are now. It is no experiment, and keeps nothing."""

    view: str = Field(json_schema_extra={"enum": list(VIEWS)})

    def run(self, workbench: Workbench, files: Files) -> str:
        if self.view not in VIEWS:
            raise BadInput(f"The views are {', '.join(VIEWS)}.")
        return workbench.profile(files, self.view)


class Tune(Tool):
    """Search the TUNABLES of your kernel.py, at no cost in tokens. Your files stay as they are."""

    description: str = Field("the agent's kernel", description="The idea in one line, for the pull request.")

    def run(self, workbench: Workbench, files: Files) -> str:
        return workbench.tune(files, self.description)


_TOOLS: dict[str, type[Tool]] = {
    "write_file": WriteFile,
    "edit_file": EditFile,
    "restore_best": RestoreBest,
    "experiment": RunExperiment,
    "profile": ProfileKernel,
    "tune": Tune,
}


def _definition(name: str, tool: type[Tool]) -> ToolParam:
    schema = tool.model_json_schema()
    del schema["title"]
    return {
        "name": name,
        "description": schema.pop("description"),
        "input_schema": schema,
        "eager_input_streaming": True,  # or the writing of a long file would look like a stall
    }


DEFINITIONS = [_definition(name, tool) for name, tool in _TOOLS.items()]


def listing(files: Mapping[str, bytes]) -> str:
    return "\n\n".join(
        f"{name}:\n```\n{content.decode(errors='replace').rstrip()}\n```" for name, content in files.items()
    )


def run_tools(
    calls: Sequence[ToolUseBlock], workbench: Workbench, files: Files, redact: Callable[[str], str]
) -> list[ToolResultBlockParam]:
    """In order. After a bad call the rest are skipped, since an experiment would judge the wrong file."""
    results: list[ToolResultBlockParam] = []
    failed = False
    for call in calls:
        try:
            if failed:
                raise BadInput("Not run, since an earlier call in this reply failed.")
            text = _parse(call, redact).run(workbench, files)
        except BadInput as error:
            text, failed = str(error), True
        if len(text) > MAX_RESULT:
            text = f"{text[:MAX_RESULT]}\n[{len(text) - MAX_RESULT} more characters]"
        results.append({"type": "tool_result", "tool_use_id": call.id, "content": text, "is_error": failed})
    return results


def _parse(call: ToolUseBlock, redact: Callable[[str], str]) -> Tool:
    if call.name not in _TOOLS:
        raise BadInput(f"There is no such tool. The tools are {', '.join(_TOOLS)}.")
    if not isinstance(call.input, dict):
        raise BadInput("The input must be an object.")
    fields = {key: redact(value) if isinstance(value, str) else value for key, value in call.input.items()}
    try:
        return _TOOLS[call.name].model_validate(fields)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
        raise BadInput("; ".join(problems)) from None
