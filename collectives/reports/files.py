"""The files that `report` and `compare` are given: our results, or what nccl-tests wrote."""

import re
from pathlib import Path

from collectives.bench.results.schema import Results, ResultsError
from collectives.bench.sizes import format_size
from collectives.reports.logs.json_file import printed_run
from collectives.reports.logs.rows import results_of
from collectives.reports.logs.text import printed_runs
from collectives.reports.results_file import parse_results

MOST_BYTES = 256 << 20
# nccl-tests prints plain ASCII. Terminals add colours and controls, and editors other spaces.
_UNSEEN = re.compile(r"\x1b\[[0-9;?]{0,20}[A-Za-z]|[\x00-\x08\x0e-\x1f\ufeff]")
_SPACES = re.compile(r"[^\S\r\n ]|[\ufffd\u200b]")


def read_run(path: Path, collective: str | None = None) -> Results:
    """Go by the content, whatever the name. `collective` is for a log that does not say."""
    content = _read_content(path)
    text = content.decode("utf-8", errors="replace")
    text = _SPACES.sub(" ", _UNSEEN.sub("", text))
    is_object = text.lstrip().startswith("{")
    try:
        runs = [*filter(None, [printed_run(text)])] if is_object else printed_runs(text)
        if runs:
            return results_of(runs, path.name, collective)
    except ValueError as error:
        raise ResultsError(f"{path}: {error}") from None
    if is_object or path.suffix.lower() == ".json":
        return parse_results(content, path)
    raise ResultsError(
        f"{path} is not a results file, nor a log of nccl-tests: it has no row of the table that "
        "starts with size, count and type. Make one with `collectives bench FILE.yaml --json OUT`"
    )


def _read_content(path: Path) -> bytes:
    """Read once and within a limit, since `path` may be a pipe."""
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ResultsError(f"{path}: {error.strerror}") from None
    if len(content) > MOST_BYTES:
        raise ResultsError(
            f"{path} is too large: the limit is {format_size(MOST_BYTES)}; "
            "if it is a log, drop its debug lines with grep -v 'NCCL INFO'"
        )
    return content
