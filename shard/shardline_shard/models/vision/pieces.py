"""Runs torch code that knows nothing of steps, such as transformers' towers, a piece at a time.

The code gets a thread of its own, which runs only while the caller waits for it. Its operations are counted as they
pass, and a product too large for one piece is done in slices of rows. Pieces end where the shapes say, never the
clock, so a result does not depend on what runs between them.
"""

import math
import sys
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from contextlib import closing
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shardline_shard.models.vision.arithmetic import Arithmetic
from shardline_shard.parallel import Group

Result = TypeVar("Result")

ELEMENT_FLOPS = 128
"""Writing one element to fresh memory takes about as long as this much arithmetic."""
PRODUCTS = (functional.linear, functional.conv3d)
BY_ROWS = (*PRODUCTS, functional.gelu, functional.silu)
PATIENCE = 0.005
"""Seconds that a step waits for work in the background."""


class _Stopped(BaseException):
    pass


class _Pacer(TorchFunctionMode):
    def __init__(self, arithmetic: Arithmetic, piece_flops: float, pause: Callable[[float], None]) -> None:
        super().__init__()
        self._arithmetic, self._piece_flops, self._pause = arithmetic, piece_flops, pause
        self.spent = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, run = kwargs or {}, self._arithmetic.substitute(func)
        if func is functional.scaled_dot_product_attention and not kwargs.get("is_causal"):
            query, key = args[:2]
            attend = self._arithmetic.attention(*args, **kwargs)
            return self._in_slices(attend, query, -2, 4 * query.numel() * key.shape[-2])
        if func in BY_ROWS and args[0].dim() > 1:
            x, *rest = args
            axis = 0 if func is functional.conv3d else -2
            flops = x.numel() * (2 * len(rest[0]) if func in PRODUCTS else ELEMENT_FLOPS)
            return self._in_slices(lambda *rows: run(x.narrow(axis, *rows), *rest, **kwargs), x, axis, flops)
        result = run(*args, **kwargs)
        if isinstance(result, Tensor) and (result._base is None or run is not func):
            self._spend(ELEMENT_FLOPS * result.numel())
        return result

    def _in_slices(self, compute: Callable[[int, int], Tensor], x: Tensor, axis: int, flops: float) -> Tensor:
        """`compute(start, count)` gives the result for those rows of `x`, which lie along `axis`."""
        rows = x.shape[axis]
        each = max(1, int(rows * self._piece_flops / max(flops, 1)))
        if each >= rows:
            result = compute(0, rows)
            self._spend(flops)
            return result
        for start in range(0, rows, each):
            count = min(each, rows - start)
            part = compute(start, count)
            if start == 0:
                shape = list(part.shape)
                shape[axis] = rows
                result = part.new_empty(shape)
            result.narrow(axis, start, count).copy_(part)
            self._spend(flops * count / rows)
        return result

    def _spend(self, flops: float) -> None:
        self.spent += flops
        if self.spent >= self._piece_flops / 2:
            spent, self.spent = self.spent, 0.0
            self._pause(spent)


def in_pieces(work: Callable[[], Result], piece_flops: float, arithmetic: Arithmetic) -> Generator[float, None, Result]:
    """Yield the arithmetic that each piece took. Closing the generator ends the work and frees its memory."""
    outcome: Future[Result] = Future()
    reports: SimpleQueue[float | None] = SimpleQueue()
    goes_on: SimpleQueue[bool] = SimpleQueue()

    def pause(flops: float) -> None:
        reports.put(flops)
        if not goes_on.get():
            raise _Stopped

    pacer = _Pacer(arithmetic, piece_flops, pause)

    def run() -> None:
        try:
            with torch.no_grad(), pacer:
                outcome.set_result(work())
        except _Stopped:
            pass
        except Exception as error:
            outcome.set_exception(error)
        finally:
            reports.put(None)

    thread = Thread(target=run, name="tower", daemon=True)
    thread.start()
    try:
        while (flops := reports.get()) is not None:
            yield flops
            goes_on.put(True)
    finally:
        if not sys.is_finalizing():  # when no other thread may run any more
            goes_on.put(False)
            thread.join()
    yield pacer.spent
    return outcome.result()


def in_background(work: Callable[[], Result]) -> Generator[float, None, Result]:
    """For work that cannot be divided but releases the GIL, as decoding a file does. Yield infinity until it ends."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    Thread(target=run, name="decoding", daemon=True).start()
    while not wait([outcome], PATIENCE).done:
        yield math.inf
    return outcome.result()


def in_lockstep(group: Group, work: Generator[float, None, None]) -> Generator[float, None, None]:
    """Let each rank do work of its own, while all yield the same costs, end together, and raise the same ValueError."""
    with closing(work):
        while True:
            cost, error = None, ""
            try:
                cost = next(work, None)
            except Exception as failure:  # it touches nothing that other requests need
                error = ascii(str(failure))[1:-1][:400] or type(failure).__name__
            total, running, failed = group.all_reduce(torch.tensor([cost or 0.0, cost is not None, bool(error)]))
            if failed:
                raise ValueError(next(filter(None, group.gather_text(error))))
            if not running:
                return
            yield float(total / running)
