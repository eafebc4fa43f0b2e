"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import typer

from autokernel_ci.cli import bench, doctor, nightly, optimize, profile_command, verify

app = typer.Typer(
    help="Finds faster kernels for a repository's PyTorch models, and proposes them as pull requests.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    doctor.doctor,
    profile_command.profile,
    bench.extract,
    bench.bench,
    optimize.optimize,
    verify.verify,
    nightly.nightly,
    nightly.publish,
):
    app.command()(command)


def main() -> None:
    app(prog_name="autokernel-ci")
