"""What a reader must know before trusting a run's figures."""

from collectives.bench.results.labels import counted
from collectives.bench.results.schema import REWRITTEN, Results

#: Saved results are recognised as tuned by this very sentence.
TUNED = "auto follows this machine's tuning profile; --untuned ignores it."
_BUSY = "Warning: the host was busy."
_SAME_INPUT = (
    "The input never changed, so MPI could read it from its own cache, which it cannot in a "
    f"program. `timing: {REWRITTEN}` writes the input before each call."
)


def caveats(results: Results) -> list[str]:
    sentences = [*notes_of(results), *row_caveats(results)]
    if wrong := results.wrong_rows:
        sentences.append(
            f"Wrong results in {wrong} of {counted(len(results.rows), 'measurement')}."
        )
    if not results.complete:
        sentences.append("The run was interrupted, so some measurements are missing.")
    return sentences


def notes_of(results: Results) -> list[str]:
    """Return what the run said of its machine before it measured anything."""
    notes = results.run.get("notes")
    return [str(note) for note in notes] if isinstance(notes, list) else []


def is_noted_as_busy(results: Results) -> bool:
    """A log of `collectives perf` says that its host was busy, but not in which rows."""
    return any(note.startswith(_BUSY) for note in notes_of(results))


def row_caveats(results: Results) -> list[str]:
    """Return what limits the meaning of the ratios between rows."""
    flatters_mpi = results.run.get("backend") == "host" and any(
        "mpi" in row.speedups and row.timing != REWRITTEN and not (row.rotate or row.in_place)
        for row in results.rows
    )
    return [*busy_caveats(results), *[_SAME_INPUT] * flatters_mpi]


def busy_caveats(results: Results) -> list[str]:
    if not (waits := [row.core_wait for row in results.rows if row.is_busy]):
        return []
    return [
        f"{_BUSY} In {len(waits)} of "
        f"{counted(len(results.rows), 'measurement')} a rank spent up to {min(max(waits), 1):.0%} "
        "of the time waiting for a core, so those times are unreliable and give no ratio. Measure "
        "on a quiet host, with a core for each rank."
    ]
