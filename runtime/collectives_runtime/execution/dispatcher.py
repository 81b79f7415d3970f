"""The native dispatcher in native/."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from collectives_runtime import extensions
from collectives_runtime.faults.flight_recorder import Activity
from collectives_runtime.faults.health import Health
from collectives_runtime.memory.interface import Memory
from collectives_runtime.memory.tensors import numpy_dtype
from collectives_runtime.memory.windows import Window
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.uneven import counted_form

from .work import Work

if TYPE_CHECKING:
    from .schedulers import Scheduler

native = extensions.load("dispatcher")


def dispatcher_for(
    call: Call,
    scheduler: "Scheduler",
    memory: Memory,
    health: Health,
    activity: Activity,
    otherwise: Callable[[Any, Any, bool], Any],
) -> Any:
    """None if it could not help. It records each call, and then launches it or returns
    `otherwise(x, out, is_async)`."""
    if scheduler.native is None or memory.streams.is_profiled:
        return None
    inputs, results = call.inputs(health.position), call.results(health.position)
    arrays, hooks = (*inputs, *results), memory.streams.device_hooks
    if any(len(info.shape) > native.MOST_AXES for info in arrays):
        return None
    form = counted_form(call)
    # On a GPU, a barrier must also wait for the device, which its communicator sees to.
    if not (form.row_bytes or all(info.size for info in arrays)) or (hooks and not arrays):
        return None
    messages = (call.items or ()) if call.links else ()
    addressees = [(message.options["peer"], message.options["tag"]) for message in messages]
    if hasattr(sys.modules.get("torch"), "Tensor"):
        _introduce_torch(sys.modules["torch"])
    offsets = dict(enumerate(pairing.in_place_offset for pairing in scheduler.pairings))
    return native.Dispatcher(
        launcher=scheduler.native,
        follows_device_offsets=scheduler.follows_device_offsets,
        health=health,
        recorder=health.recorder.hooks(activity),
        otherwise=otherwise,
        window_type=Window,
        device=hooks,
        inputs=tuple((*info, offsets.get(index)) for index, info in enumerate(inputs)),
        outputs=tuple((*info, None) for info in results),
        takes_lists=call.is_plural,
        gives_tuple=call.spec.has_several_results,
        needs_out=call.spec.needs_out or bool(results and not inputs),
        keeps_out=call.spec.needs_out and call.links is None,
        starts_natively=scheduler.starts_natively,
        addressees=np.array(addressees, np.int64).tobytes(),
        counted_form=form,
        position=health.position,
        group_size=call.group_size,
        work_type=Work,
        gate=ctypes.addressof(scheduler.gate) if scheduler.gate is not None else 0,
        owner=scheduler,
    )


@functools.cache
def _introduce_torch(torch: Any) -> None:
    """A release without DLPack's C interface leaves tensors to the slow path."""
    if exchange_api := getattr(torch.Tensor, "__dlpack_c_exchange_api__", None):
        native.introduce_torch(
            exchange_api,
            torch.Tensor,
            torch.nn.Parameter,
            numpy_dtype,
            torch.empty_like,
            torch.empty_strided,
            torch._C._increment_version,
            torch.is_grad_enabled,
        )
