"""Runs the command line inside the test's own process, which is quicker than `jobs.run_cli`."""

from typer.testing import CliRunner

from collectives.cli import app


def invoke(*args):
    """Return the result, with `.exit_code` and `.output`. Errors are raised, not printed."""
    return CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
