"""The command line.

A command imports torch, the sandbox and other slow modules only when it runs. So `--help` is quick, and the
commands that publish and report work on a machine with no torch.
"""

import typer

from autokernel_ci.cli import (
    baseline,
    bench,
    doctor,
    export,
    fleet,
    gate,
    init,
    kernelbench,
    nightly,
    optimize,
    prebuild,
    profile_command,
    report,
    verify,
)

app = typer.Typer(
    help="Finds faster kernels for a repository's PyTorch models, and proposes them as pull requests.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    init.init,
    doctor.doctor,
    profile_command.profile,
    bench.extract,
    bench.bench,
    optimize.optimize,
    verify.verify,
    nightly.nightly,
    nightly.publish,
    gate.gate,
    baseline.baseline,
    report.report,
    export.export,
    prebuild.prebuild,
):
    app.command()(command)
app.add_typer(fleet.app, name="fleet")
app.add_typer(kernelbench.app, name="kernelbench")


def main() -> None:
    app(prog_name="autokernel-ci")
