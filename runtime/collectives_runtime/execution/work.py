"""Handles on calls that go on after they have returned."""

from typing import Any

from collectives_runtime.memory.streams import Request


class Work:
    """A call made with `async_op=True`. Leave its arrays alone until `wait` has returned."""

    __slots__ = ("__weakref__", "_request", "_result")

    def __init__(self, request: Request, result: Any) -> None:
        self._request, self._result = request, result

    def is_completed(self) -> bool:
        """Whether the call has finished or failed. It does not block, and `wait` tells which."""
        return self._request.is_completed()

    def wait(self) -> Any:
        """Return what the blocking call would have, or raise its error.

        On a GPU it makes the current stream wait for the call."""
        self._request.wait()
        return self._result


class AllOf:
    """Several requests as one."""

    def __init__(self, requests: list[Request]) -> None:
        self._requests = requests

    def is_completed(self) -> bool:
        return all([request.is_completed() for request in self._requests])  # noqa: C419

    def wait(self) -> None:
        """If one fails so do the rest, which must stop using their arrays before we raise."""
        errors = []
        for request in self._requests:
            try:
                request.wait()
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]
