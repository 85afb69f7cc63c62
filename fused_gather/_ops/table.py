"""All our ops. csrc/ops has their schemas and kernels.

Nothing in a row may ask for the rank: ranks share an on-disk compile cache, whose key holds only
the graph. What depends on the rank comes in as an argument.
"""

import dataclasses
from typing import Any

from fused_gather._ops import all_gather, all_to_all, local, reduce_scatter
from fused_gather._ops.row import Row, ops


def _started(row: Row, op: Any) -> Row:
    """The row of an op that starts this row's collective. Its result is flat."""

    def fake(call: Any) -> Any:
        result = row.fake(call)
        return result.new_empty(result.numel())

    return Row(op, fake, stands_for=row.stands_for, implied=row.implied, is_started=True)


def _into(row: Row, op: Any) -> Row:
    """The row of an op that writes this row's result to `out`. Compiled graphs never hold one."""
    return Row(op, lambda call: call.out, stands_for=row.stands_for)


_COLLECTIVES = [
    all_gather.ROW,
    all_gather.LENGTHS,
    reduce_scatter.ROW,
    all_to_all.ROW,
    all_to_all.LENGTHS,
]
_ALL = [
    *_COLLECTIVES,
    *(_started(row, row.started) for row in _COLLECTIVES),
    *local.ROWS,
    _into(all_gather.ROW, ops._all_gather_into.default),
    _into(reduce_scatter.ROW, ops._reduce_scatter_into.default),
    # The public op is a gather with some arguments fixed.
    dataclasses.replace(
        all_gather.ROW,
        op=ops.gather_unpad.default,
        implied={"sizes": [], "grad": "sum", "async_op": False},
    ),
    # Only saved programs hold these.
    _started(all_gather.ROW, ops._all_gather_flat.default),
    _started(reduce_scatter.ROW, ops._reduce_scatter_flat.default),
]
ROWS: dict[str, Row] = {row.op.name(): row for row in _ALL}
