"""How one rank's failure or skip is told to the others."""

from dataclasses import dataclass
from enum import IntEnum

import pytest

from collectives_runtime.errors import CollectiveTimeout


class Kind(IntEnum):
    """The lowest explains a test best: a timeout is often the echo of another rank's failure."""

    FAILURE = 0
    TIMEOUT = 1
    SKIP = 2


@dataclass(frozen=True)
class EarlyEnd:
    """Why a rank left a phase of a test before its end."""

    kind: Kind
    summary: str
    text: str

    def retold(self, rank: int) -> pytest.ExceptionInfo[BaseException] | None:
        """Return an exception that ends the test in the same way on another rank."""

        def end_test() -> None:
            if self.kind is Kind.SKIP:
                pytest.skip(self.text)
            pytest.fail(f"on rank {rank}:\n{self.text}", pytrace=False)

        return pytest.CallInfo.from_call(end_test, "call").excinfo


def early_end(item: pytest.Item, call: pytest.CallInfo[None]) -> EarlyEnd | None:
    if call.excinfo is None:
        return None
    summary = call.excinfo.exconly().splitlines()[0]
    if call.excinfo.errisinstance(pytest.skip.Exception):
        return EarlyEnd(Kind.SKIP, summary, str(call.excinfo.value))
    report = pytest.TestReport.from_item_and_call(item, call)
    output = "".join(f"\n--- {title} ---\n{text}" for title, text in report.sections)
    kind = Kind.TIMEOUT if call.excinfo.errisinstance(CollectiveTimeout) else Kind.FAILURE
    return EarlyEnd(kind, summary, report.longreprtext + output)
