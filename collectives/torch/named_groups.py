"""The groups under process groups, as attributes such as `cuda_default` and `cpu_3`.

Dynamo will not look inside a process group. A module's attribute it reads afresh on every call,
and guards, so compiled code finds the group of the rank that runs it.
"""

from torch._C._distributed_c10d import _resolve_process_group

from collectives.api.group import Group

from .creation import group_on


def __getattr__(attribute: str) -> Group:
    device, _, name = attribute.partition("_")
    if device not in ("cpu", "cuda"):
        raise AttributeError(attribute)
    return group_on(None if name == "default" else _resolve_process_group(name), device == "cuda")
