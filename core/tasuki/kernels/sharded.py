"""One rank's operations, with the sums over ranks that make them the whole model's."""

from typing import Any, Generic, Protocol

from tasuki.kernels.interface import Experts, Forward, Linear, Ops, Rows


class RankOps(Ops[Rows], Protocol[Rows]):
    def columns(self, x: Rows, start: int, width: int) -> Rows: ...

    def spread(self, x: Rows, start: int, width: int) -> Rows:
        """Rows of that width, which are zero but for `x`."""

    def reduce(self, x: Rows) -> Rows:
        """The sum of every rank's."""


class _Sharded(Generic[Rows]):
    def __init__(self, ops: RankOps[Rows]) -> None:
        self._ops = ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, table: Linear) -> Rows:
        assert table.within
        return self._ops.reduce(self._ops.spread(self._ops.embed(table), *table.within))

    def linear(self, x: Rows, layer: Linear) -> Rows:
        own = self._ops.columns(x, layer.within[0], layer.inputs) if layer.within else x
        out = self._ops.linear(own, layer)
        return self._ops.reduce(out) if layer.partial else out

    def experts(self, x: Rows, scores: Rows, experts: Experts) -> Rows:
        return self._ops.reduce(self._ops.experts(x, scores, experts))


def sharded(forward: Forward) -> Forward:
    return lambda ops: forward(_Sharded(ops))  # type: ignore[arg-type]
