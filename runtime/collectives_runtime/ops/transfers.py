"""The specs of calls in which only some ranks take part."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from collectives_runtime.errors import ArgumentError

from .calls import ArrayInfo, Call, Link, OpSpec, Shape, abridged
from .routes import Pairs, Routing
from .specs import Barrier, check_call


class PointToPoint(OpSpec):
    """Its operand is the message. A tag is only compared: messages match by their order."""

    options = {"peer": 0, "tag": 0}
    is_send: ClassVar[bool]

    def inputs(self, call: Call, position: int) -> tuple[ArrayInfo, ...]:
        return call.operands if self.is_send else ()

    def result_shapes(self, call: Call, position: int) -> tuple[Shape, ...]:
        return () if self.is_send else (call.operand.shape,)

    def routing(self, call: Call, position: int) -> Routing:
        peer = call.options["peer"]
        if peer == position:
            raise ArgumentError(f"peer {peer} is this rank itself; copy the array, or use exchange")
        pair = (position, peer) if self.is_send else (peer, position)
        return Pairs(call.group_size, call.operand.size, {pair})

    def links(self, call: Call) -> tuple[Link, ...]:
        return (link_of(call),)

    def describe(self, call: Call, most_arrays: int | None = None) -> str:
        shown = call.options if call.options["tag"] else {"peer": call.options["peer"]}
        return self.spell(call, [str(call.operand)], shown)

    def signature(self, call: Call) -> str:
        return f"{call.operand} by {call.algorithm}, tag {call.options['tag']}"


class Send(PointToPoint):
    name = "send"
    is_send = True


class Recv(PointToPoint):
    name = "recv"
    is_send, needs_out = False, True


class SendsAndRecvs(OpSpec):
    """Its items are its sends, and then its recvs."""

    name = "exchange"
    needs_out = True

    def routing(self, call: Call, position: int) -> Routing:
        """Checks the messages to this rank itself. Each item has a routing of its own."""
        sent, due = (
            [str(item.operand) for item in call.items or () if link_of(item) == (position, is_send)]
            for is_send in (True, False)
        )
        if sent != due:
            raise ArgumentError(
                f"this rank sends itself {abridged(sent, None)}, but receives "
                f"{abridged(due, None)}; list the same arrays in the same order"
            )
        return Pairs(call.group_size, 0, set())

    def links(self, call: Call) -> tuple[Link, ...]:
        return tuple(map(link_of, call.items or ()))

    def operand_name(self, call: Call, side: str, index: int) -> str:
        return f"{'sends' if side == 'x' else 'recvs'}[{index}]"

    def describe(self, call: Call, most_arrays: int | None = None) -> str:
        def messages(is_send: bool) -> str:
            items = (item for item in call.items or () if link_of(item).is_send == is_send)
            return abridged(list(map(_as_message, items)), most_arrays)

        return self.spell(call, [f"sends={messages(True)}", f"recvs={messages(False)}"], {})


@dataclass(frozen=True)
class RollCall(Barrier):
    """A barrier of some positions."""

    peers: tuple[int, ...] = ()

    def links(self, call: Call) -> tuple[Link, ...]:
        return tuple(Link(peer, is_send) for peer in self.peers for is_send in (True, False))


SEND, RECV, EXCHANGE = Send(), Recv(), SendsAndRecvs()


def link_of(call: Call) -> Link:
    """Of a send or recv."""
    return Link(call.options["peer"], call.spec is SEND)


def _as_message(call: Call) -> str:
    tag = f", tag={call.options['tag']}" if call.options["tag"] else ""
    return f"({call.operand}, {link_of(call).peer}{tag})"


def check_exchange(
    sends: Sequence[tuple[ArrayInfo, int]],
    recvs: Sequence[tuple[ArrayInfo, int]],
    group_size: int,
    algorithm: Any,
    tags: Iterable[int] = (),
) -> Call:
    """`tags` are those of the sends, and then those of the recvs."""
    tags = iter(tags)
    items = tuple(
        check_call(spec, *info, group_size, algorithm, peer=peer, tag=next(tags, 0))
        for spec, messages in ((SEND, sends), (RECV, recvs))
        for info, peer in messages
    )
    operands = tuple(item.operand for item in items)
    return Call(EXCHANGE, operands, group_size, algorithm=algorithm, items=items)
