"""Running a compiler, and telling its failure in one line."""

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path


class CompilerFailure(Exception):
    """The caller adds what the user can do about it."""


def run_compiler(command: Sequence[str | Path], seconds: int) -> str:
    """Return what it printed."""
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=seconds,
            check=True,
        ).stdout
    except subprocess.CalledProcessError as error:
        complaints = (line for line in error.stderr.splitlines() if re.search("error|fatal", line))
        problem = next(complaints, f"exit status {error.returncode}")
    except subprocess.TimeoutExpired:
        problem = f"still running after {seconds} s"
    except OSError as error:
        problem = str(error)
    raise CompilerFailure(problem)
