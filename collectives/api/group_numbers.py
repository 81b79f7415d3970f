"""Numbers that stand for groups, and for their `moe_all_to_all`s, where only tensors can be passed,
as in a compiled graph."""

import itertools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class Number:
    value: int
    #: None until `hold_numbers_in`. A compiler takes it as an input, where it would compile again
    #: for each int. A NumPy array would fail Dynamo's guards under inference_mode.
    tensor: Any


_groups: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_numbers: "weakref.WeakSet[Number]" = weakref.WeakSet()
_unused = itertools.count()
_lock = threading.Lock()
_new_tensor: Callable[[int], Any] | None = None


def new_number(group: object) -> Number:
    with _lock:
        value = next(_unused)
        number = Number(value, _new_tensor(value) if _new_tensor else None)
        _groups[value] = group
        _numbers.add(number)
    return number


def hold_numbers_in(new_tensor: Callable[[int], Any]) -> None:
    """Give every group's number a tensor, now and from now on. Groups may precede PyTorch."""
    global _new_tensor
    with _lock:
        _new_tensor = new_tensor
        for number in _numbers:
            number.tensor = new_tensor(number.value)


def group_numbered(number: int) -> Any:
    """None once nothing refers to it."""
    return _groups.get(number)
