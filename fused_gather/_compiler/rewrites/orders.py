"""The two orders in which a collective can send a tensor's rows, and a matmul take them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fused_gather._chunk import chunk_rows, shape_with
from fused_gather._compiler.rewrites import rows
from fused_gather._compiler.rewrites.builder import Builder
from fused_gather._compiler.rewrites.rows import aten, value, width
from fused_gather._ops import ops


@dataclass
class Order:
    builder: Builder
    # The whole's shape without its width, and how it is split.
    lengths: list[Any]
    dim: int
    num_ranks: int
    # The matrices that are in this order already, for all orders of one pass.
    packed: dict[Any, fx.Node]

    @property
    def slot_rows(self) -> Any:
        rows_here = chunk_rows(self.lengths[self.dim], self.num_ranks)
        return math.prod(shape_with(self.lengths, self.dim, rows_here))

    def key(self, node: fx.Node) -> Any:
        return rows.beneath_views(node), f"{self.lengths} {self.dim} {self.num_ranks}"

    def pack(self, beside: fx.Node, node: fx.Node, *options: Any) -> fx.Node:
        """The matrix of the node's rows in this order, with zeros as padding."""
        if (key := self.key(node)) not in self.packed:
            shaped = aten.reshape.default, [*self.lengths, width(node)]
            matrix = aten.view.default, [self.slot_rows * self.num_ranks, width(node)]
            steps = self._packing(width(node), *options)
            self.packed[key] = self.builder.chain(beside, key[0], shaped, *steps, matrix)
        return self.packed[key]

    def unpack(self, beside: fx.Node, matrix: fx.Node) -> fx.Node:
        """Back in the tensor's own order and shape."""
        return self.builder.chain(beside, matrix, *self._unpacking(width(matrix)))

    def multiply(self, matmul: fx.Node, operand: fx.Node) -> fx.Node:
        *bias, _, weight = matmul.args
        return self.builder.call(matmul, matmul.target, *bias, operand, weight, **matmul.kwargs)

    def redirect(self, whole: fx.Node, matrix: fx.Node, uses: list[Any]) -> None:
        """Lets these uses of `whole` read `matrix`, which has its rows in this order."""
        builder, twins = self.builder, {whole: matrix}

        def twin(node: Any) -> fx.Node:
            if node not in twins:
                twins[node] = source = twin(node.args[0])
                if not rows.keeps_rows(node):
                    twins[node] = builder.call(node, node.target, source, *node.args[1:])
            return twins[node]

        for user, read, transposed in uses:
            before = user.all_input_nodes
            if rows.sums_rows(user, transposed):
                user.replace_input_with(read, twin(read))
            elif (other := rows.summed_with(user, read, transposed)) is None:
                builder.replace(user, self._product(user, twin(read)))
            elif transposed:
                user.args = twin(read), self.pack(user, other)
            else:
                packed = builder.call(user, aten.permute.default, self.pack(user, other), [1, 0])
                user.args = packed, twin(read)
            for each in before:
                builder.prune(each)

    def _product(self, matmul: fx.Node, operand: fx.Node) -> fx.Node:
        product = self.unpack(matmul, self.multiply(matmul, operand))
        return self.builder.call(matmul, aten.view.default, product, list(value(matmul).shape))

    def _packing(self, columns: Any, *options: Any) -> list[tuple[Any, ...]]:
        raise NotImplementedError

    def _unpacking(self, columns: Any) -> list[tuple[Any, ...]]:
        raise NotImplementedError


class SlotOrder(Order):
    """That of a staging buffer, which eager calls send too. Rows are multiples of 16 bytes."""

    def _packing(self, columns: Any, *checked: Any) -> list[tuple[Any, ...]]:
        numel = self.slot_rows * columns
        if not checked:
            return [(ops._pack.default, self.dim, self.num_ranks, numel)]
        own_rows, group_name = checked
        return [(ops._pack_shards.default, self.dim, own_rows, numel, group_name)]

    def _unpacking(self, columns: Any) -> list[tuple[Any, ...]]:
        return [(ops._unpack.default, [*self.lengths, columns], self.dim, self.num_ranks)]


class RowsFirst(Order):
    """The split dim comes first, so all padding lies at the tail. Inductor fuses these copies."""

    def to_front(self) -> tuple[Any, ...]:
        dims = list(range(len(self.lengths) + 1))
        return aten.permute.default, [dims.pop(self.dim), *dims]

    def from_front(self, padded: Any, length: Any, columns: Any) -> list[tuple[Any, ...]]:
        """For a matrix of `padded` rows along the split dim, of which `length` are valid."""
        others = self.lengths[: self.dim] + self.lengths[self.dim + 1 :]
        dims = list(range(1, len(self.lengths) + 1))
        dims.insert(self.dim, 0)
        valid = aten.slice.Tensor, 0, 0, length
        return [
            (aten.view.default, [padded, *others, columns]),
            valid,
            (aten.permute.default, dims),
        ]

    def _packing(self, columns: Any, *_: Any) -> list[tuple[Any, ...]]:
        size = self.lengths[self.dim]
        tail = chunk_rows(size, self.num_ranks) * self.num_ranks - size
        pad = aten.constant_pad_nd.default, [0, 0] * len(self.lengths) + [0, tail]
        return [self.to_front(), pad, DENSE]

    def _unpacking(self, columns: Any) -> list[tuple[Any, ...]]:
        size = self.lengths[self.dim]
        padded = chunk_rows(size, self.num_ranks) * self.num_ranks
        return [*self.from_front(padded, size, columns), DENSE]

    def _product(self, matmul: fx.Node, operand: fx.Node) -> fx.Node:
        if matmul.target is aten.mm.default:
            return super()._product(matmul, operand)
        # A pipeline takes no bias.
        bias, rows_of_whole, weight = matmul.args
        plain = self.builder.call(matmul, aten.mm.default, rows_of_whole, weight)
        product = super()._product(plain, operand)
        self.builder.prune(plain)
        return self.builder.call(matmul, aten.add.Tensor, product, bias)


DENSE = aten.clone.default, {"memory_format": torch.contiguous_format}
