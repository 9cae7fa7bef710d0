"""All-to-alls that start at one point of a pass and finish at a later one, so that GEMMs can run between the two.

A ticket, which is an empty tensor, joins a start to its finish in autograd's graph. In the backward pass they swap
roles, and autograd runs the latest node first. So gradients overlap as their rows did, in the same order on all ranks.

A start's `anchor` gets no gradient. It keeps the start, and whatever made the anchor, in the backward pass of a rank
whose own rows would not.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from fp8gate.kernels.quantise import Quantised, stand_in
from fp8gate.kernels.routing import Routes

Group = distributed.ProcessGroup | None


@dataclass(frozen=True)
class Trip:
    """The rows that this rank sends to each rank, and receives from each."""

    sent: list[int]
    received: list[int]
    group: Group

    @property
    def back(self) -> "Trip":
        return Trip(self.received, self.sent, self.group)

    def start(self, rows: Tensor) -> Callable[[], Tensor]:
        """The result waits for the rows that arrive. Under NCCL only the stream waits, and the host goes on."""
        arrived = rows.new_empty(sum(self.received), rows.shape[1])
        work = distributed.all_to_all_single(
            arrived, rows.detach().contiguous(), self.received, self.sent, self.group, async_op=True
        )

        def wait() -> Tensor:
            work.wait()
            return arrived

        return wait

    def carry(self, rows: Tensor) -> Tensor:
        return self.start(rows)()

    def carry_cast(self, cast: Quantised) -> Quantised:
        return _unpacked(self.carry(_packed(cast)), cast)


class Lane:
    """The way to one run of experts on every rank, and back. It holds one transfer at a time.

    Rows arrive rank after rank, and `arrivals` sorts them by expert.
    """

    def __init__(self, trip: Trip, arrivals: Routes) -> None:
        self.trip, self.arrivals = trip, arrivals
        self._positions = arrivals.positions().flatten()
        self._wait: Callable[[], Tensor] | None = None

    def start(self, rows: Tensor, outward: bool) -> None:
        self._wait = self.trip.start(rows) if outward else self.trip.back.start(rows.index_select(0, self._positions))

    def finish(self, outward: bool) -> Tensor:
        wait, self._wait = self._wait, None
        assert wait
        return wait().index_select(0, self.arrivals.order) if outward else wait()


def send(lanes: Sequence[Lane], rows: Tensor, cast: Quantised | None, anchor: Tensor) -> Tensor:
    """Start all lanes' rows, which stand lane after lane, towards their experts. A `cast` travels in their place."""
    ticket: Tensor = _Start.apply(rows, lanes, True, cast, anchor)  # type: ignore[no-untyped-call]
    return ticket


def receive(lane: Lane, ticket: Tensor, sent: Quantised | None) -> tuple[Tensor, Quantised | None]:
    """One lane's rows by expert. If a cast was `sent`, a stand-in for them, and the cast that arrived."""
    if sent is None:
        return _Finish.apply([lane], True, None, ticket), None  # type: ignore[no-untyped-call]
    cast = _unpacked(lane.finish(True), sent)
    return _Finish.apply([lane], True, cast.data.shape, ticket), cast  # type: ignore[no-untyped-call]


def send_back(lane: Lane, results: Tensor, anchor: Tensor) -> Tensor:
    ticket: Tensor = _Start.apply(results, [lane], False, None, anchor)  # type: ignore[no-untyped-call]
    return ticket


def receive_back(lanes: Sequence[Lane], tickets: Sequence[Tensor]) -> Tensor:
    """The results of the rows that `send` was given, in their order."""
    results: Tensor = _Finish.apply(lanes, False, None, *tickets)  # type: ignore[no-untyped-call]
    return results


def arrived_values(rows: Tensor, cast: Quantised) -> Tensor:
    """In the place of the stand-in that `receive` gave."""
    values: Tensor = _Values.apply(rows, cast)  # type: ignore[no-untyped-call]
    return values


def _packed(cast: Quantised) -> Tensor:
    """Each row's codes and descales go in one message."""
    grid = cast.descale.new_empty(cast.descale.numel()).copy_(cast.descale.flatten()).view(torch.uint8)
    return torch.cat([cast.data.view(torch.uint8), grid.view(len(cast.data), 4 * cast.descale.shape[1])], dim=1)


def _unpacked(message: Tensor, like: Quantised) -> Quantised:
    codes, grid = message.split([like.data.shape[1], 4 * like.descale.shape[1]], dim=1)
    descale = grid.flatten().clone().view(torch.float32).view(len(message), like.descale.shape[1])
    return Quantised(codes.view(like.data.dtype), descale)


def _start(lanes: Sequence[Lane], rows: Tensor, outward: bool) -> None:
    sizes = [sum(lane.trip.sent if outward else lane.trip.received) for lane in lanes]
    for lane, own in zip(lanes, rows.split(sizes), strict=True):
        lane.start(own, outward)


def _finish(lanes: Sequence[Lane], outward: bool) -> Tensor:
    parts = [lane.finish(outward) for lane in lanes]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, lanes: Sequence[Lane], outward: bool, cast: Quantised | None, anchor: Tensor
    ) -> Tensor:
        ctx.lanes, ctx.outward = lanes, outward
        _start(lanes, rows if cast is None else _packed(cast), outward)
        return rows.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return _finish(ctx.lanes, not ctx.outward), None, None, None, None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lanes: Sequence[Lane], outward: bool, shape: torch.Size | None, *tickets: Tensor) -> Tensor:
        """With a `shape` the lane has finished already, and the result is a stand-in."""
        ctx.lanes, ctx.outward, ctx.tickets = lanes, outward, len(tickets)
        return _finish(lanes, outward) if shape is None else stand_in(tickets[0], shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _start(ctx.lanes, gradient, not ctx.outward)
        return None, None, None, *(gradient.new_empty(0) for _ in range(ctx.tickets))


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, cast: Quantised) -> Tensor:
        return cast.dequantise().to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None
