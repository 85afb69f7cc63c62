"""The one table of rules, keyed by the function.

A rule is called as `rule(grid, function, *args, **kwargs)`, if an argument is split or is a weight
that `tensor_parallel` placed. It may return NotImplemented. Then, as for a function with no rule,
wholes.py runs the function on whole tensors.
"""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fused_gather._models.engine import gradients
from fused_gather._models.rules import (
    along,
    attention,
    autograd,
    convolutions,
    cross_entropy,
    layers,
    norms,
    pointwise,
    products,
    resizing,
    views,
    windows,
)

Rule = Callable[..., Any]
_OWNERS = torch, Tensor, F, torch.special, operator


def _functions(listed: str | Iterable[str], owners: Iterable[Any] = _OWNERS) -> list[Any]:
    """Torch's functions and methods of these names, and the getters of its attributes."""
    listed = listed.split() if isinstance(listed, str) else listed
    found: list[Any] = [getattr(owner, name, None) for name in listed for owner in owners]
    return [x if callable(x) else x.__get__ for x in found if callable(x) or hasattr(x, "__set__")]


_ARITHMETIC = "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_POINTWISE = """
    abs absolute acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh bitwise_and
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil celu clamp
    clamp_max clamp_min clip clone conj_physical copy copysign cos cosh deg2rad digamma div divide
    elu eq erf erfc erfinv exp exp2 expit expm1 fill floor floor_divide fmax fmin fmod frac ge gelu
    greater greater_equal gt hardshrink hardsigmoid hardswish hardtanh hypot invert isfinite isinf
    isnan isneginf isposinf le leaky_relu lerp less less_equal lgamma log log10 log1p log2 logaddexp
    logical_and logical_not logical_or logical_xor logit logsigmoid lt masked_fill maximum minimum
    mish mul multiply nan_to_num ne neg negative not_equal polar positive pow rad2deg reciprocal
    relu relu6 remainder round rsqrt rsub selu sgn sigmoid sign signbit silu sin sinc sinh
    softplus softshrink softsign sqrt square sub subtract tan tanh tanhshrink threshold true_divide
    truediv floordiv mod trunc xlogy zero complex empty_like full_like ones_like zeros_like
""".split()  # noqa: SIM905
_OPERATORS = [f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")]
_OPERATORS += [f"__{name}__" for name in "eq ne lt le gt ge neg pos abs invert".split()]  # noqa: SIM905
_ASSIGNMENTS = [f"__i{name}__" for name in _ARITHMETIC]
_TORCH = torch, Tensor, F, torch.special
_CHANGE_NO_VALUE = "requires_grad_", "share_memory_"
_WRITES = [
    name
    for owner in (torch, Tensor, F, nn.init)
    for name in dir(owner)
    if name.endswith("_") and not name.endswith("__") and name not in _CHANGE_NO_VALUE
]
_DESCRIBE = """
    size dim ndimension numel nelement __len__ element_size get_device stride storage_offset
    dim_order result_type has_names is_contiguous is_floating_point is_complex is_conj is_neg
    is_inference is_pinned is_same_size is_signed is_shared is_tensor _is_view _is_zerotensor
    __hash__ requires_grad_ register_post_accumulate_grad_hook _has_compatible_shallow_copy_type
    __dir__ __reduce_ex__ __repr__ untyped_storage
"""
_REARRANGE = """
    transpose swapaxes swapdims permute movedim moveaxis t T mT unsqueeze select narrow chunk unbind
    tensor_split
"""
_REDUCE = "sum mean amax amin argmax argmin var std var_mean std_mean logsumexp prod any all"
_RESHAPE = "view reshape flatten unflatten squeeze ravel"
_CONVOLUTIONS = [getattr(F, f"conv{kind}{x}d") for kind in ("", "_transpose") for x in (1, 2, 3)]

# fmt: off
_RULES: list[tuple[list[Any], Rule]] = [
    (_functions(_WRITES, (torch, Tensor, F, nn.init)), pointwise.write_otherwise),
    (_functions([*_POINTWISE, *_OPERATORS]), pointwise.apply),
    (_functions("sgn copysign"), pointwise.apply_unless_traced),
    (_functions([f"{name}_" for name in _POINTWISE], _TORCH), pointwise.write),
    (_functions(_ASSIGNMENTS), pointwise.write),
    (_functions("where"), pointwise.where),
    (_functions("to type_as float double half bfloat16 long int bool", [Tensor]), pointwise.cast),
    ([Tensor.type], pointwise.retype),
    ([Tensor.cpu], pointwise.to_host),
    (_functions("new_zeros new_ones new_empty new_full new_tensor"), pointwise.make_new),
    (_functions("rand_like randn_like"), pointwise.draw_like),
    (_functions("uniform_ normal_ exponential_ bernoulli_", [Tensor]), pointwise.draw_into),
    ([F.dropout], pointwise.dropout),
    ([F.dropout1d, F.dropout2d, F.dropout3d], pointwise.drop_channels),

    (_functions(_REARRANGE), views.rearrange),
    (_functions("split split_with_sizes"), views.split_up),
    (_functions("__getitem__"), views.get_item),
    (_functions("__setitem__"), views.set_item),
    (_functions(_RESHAPE), views.reshape),
    (_functions("expand broadcast_to"), views.expand),
    (_functions("view_as_real view_as_complex real imag conj"), views.alias),
    (_functions("detach data", (torch, Tensor)), views.detach),
    ([Tensor.contiguous], views.contiguous),
    (_functions("as_strided"), views.as_strided),
    *((_functions(f"{name}_as"), partial(views.like_another, getattr(Tensor, name)))
      for name in ("view", "reshape", "expand")),
    *((_functions(f"{name}_"), partial(views.in_place, getattr(Tensor, name), rule))
      for name, rule in [("unsqueeze", views.rearrange), ("transpose", views.rearrange),
                         ("t", views.rearrange), ("squeeze", views.reshape),
                         ("detach", views.detach)]),
    (_functions("diagonal unfold H mH adjoint", (torch, Tensor)), views.other),

    (_functions(_REDUCE, (torch, Tensor)), partial(along.along, 0, None)),
    (_functions("softmax log_softmax cumsum cumprod", _TORCH), partial(along.along, 0, None)),
    (_functions("sort argsort glu", _TORCH), partial(along.along, 0, -1)),
    (_functions("topk"), partial(along.along, 1, -1)),
    (_functions("norm repeat_interleave", (torch, Tensor)), partial(along.along, 1, None)),
    ([torch.linalg.vector_norm], partial(along.along, 1, None)),
    ([F.normalize], partial(along.along, 1, 1)),
    (_functions("max min"), along.extreme),
    (_functions("layer_norm rms_norm"), along.normalize),
    (_functions("tril triu", (torch, Tensor)), partial(along.on_last_dims, 2)),
    (_functions("flip", (torch, Tensor)), along.flip),
    ([Tensor.repeat], along.repeat),
    (_functions("index_select"), along.index_select),
    (_functions("gather scatter scatter_ scatter_add scatter_add_"), along.by_index),
    (_functions("cat concat concatenate", [torch]), along.cat),
    ([torch.stack], along.stack),

    ([F.linear], layers.linear),
    ([F.embedding], layers.embedding),
    (_functions("matmul __matmul__", (torch, Tensor, operator)), products.matmul),
    (_functions("mm", (torch, Tensor)), partial(products.of_matrices, 2)),
    (_functions("bmm", (torch, Tensor)), partial(products.of_matrices, 3)),
    (_functions("addmm", (torch, Tensor)), partial(products.add_product, 2)),
    (_functions("baddbmm", (torch, Tensor)), partial(products.add_product, 3)),
    ([torch.einsum], products.einsum),
    ([F.multi_head_attention_forward], attention.with_projections),
    ([F.scaled_dot_product_attention], attention.attend),
    ([F.cross_entropy], cross_entropy.cross_entropy),

    (_CONVOLUTIONS[:3], convolutions.convolve),
    (_CONVOLUTIONS[3:], convolutions.convolve_transposed),
    ([F.pad], windows.pad),
    (_functions("roll", (torch, Tensor)), windows.roll),
    ([F.pixel_shuffle, F.pixel_unshuffle], windows.shuffle),
    *((_functions(f"{kind}_pool{count}d", [F]), partial(windows.pool, count, kind == "max"))
      for kind in ("max", "avg") for count in (1, 2, 3)),
    *((_functions(f"adaptive_avg_pool{count}d", [F]), partial(windows.adaptive_mean, count))
      for count in (1, 2, 3)),
    ([F.interpolate], resizing.interpolate),
    ([F.group_norm], norms.group_norm),
    ([F.batch_norm], partial(norms.batch_norm, False)),
    ([F.instance_norm], partial(norms.batch_norm, True)),

    (_functions(_DESCRIBE, (torch, Tensor)), autograd.as_it_is),
    ([Tensor.register_hook], autograd.register_hook),
    (_functions("retain_grad retains_grad"), autograd.of_the_shard),
    ([Tensor.grad.__get__], autograd.get_grad),  # type: ignore[union-attr]
    ([Tensor.data.__set__], autograd.set_data),  # type: ignore[attr-defined]
    ([Tensor.__deepcopy__], autograd.deep_copy),
    (_functions("data_ptr const_data_ptr __cuda_array_interface__"), autograd.refuse_pointer),
    ([torch.autograd.grad], autograd.grad),
    ([torch.autograd.backward, Tensor.backward], autograd.backward),
]
# fmt: on

DIVIDE_WHOLES = frozenset(
    [
        F.linear,
        F.embedding,
        F.scaled_dot_product_attention,
        F.multi_head_attention_forward,
        *_CONVOLUTIONS,
    ]
)


class Row(NamedTuple):
    rule: Rule | None
    # Its gradient is exact: see gradients.py.
    is_exact: bool
    # It is about a weight itself, and gives it no gradient.
    is_of_the_object: bool
    # It writes to its first argument.
    is_write: bool
    # Its rule also takes the first argument by its name.
    takes_keywords: bool
    # Its rule may divide the work even if no operand is split.
    divides: bool


def _table() -> dict[Any, Row]:
    rules = {function: rule for found, rule in _RULES for function in found}
    exact, writes = (
        set(_functions(gradients.EXACT)),
        set(
            _functions(
                [*_WRITES, *_ASSIGNMENTS, "__setitem__"], (torch, Tensor, F, nn.init, operator)
            )
        ),
    )
    by_name = layers.linear, products.matmul, along.cat, along.stack, attention.attend
    table = {}
    for function, rule in rules.items():
        is_of_autograd = getattr(rule, "__module__", "") == autograd.__name__
        is_of_the_object = is_of_autograd or rule in (views.detach, pointwise.make_new)
        table[function] = Row(
            rule,
            function in exact,
            is_of_the_object,
            function in writes,
            rule in by_name,
            function in DIVIDE_WHOLES,
        )
    return table


TABLE = _table()
NO_RULE, DESCRIBES = Row(None, False, False, False, False, False), TABLE[Tensor.size]
ROWS = tuple(dict.fromkeys([NO_RULE, *TABLE.values()]))


def row_of(function: Any) -> Row:
    """Any attribute that the table lacks only describes its tensor."""
    is_attribute = getattr(function, "__name__", "") in ("__get__", "__set__", "__delete__")
    return TABLE.get(function) or (DESCRIBES if is_attribute else NO_RULE)


@torch.compiler.assume_constant_result
def index_of(function: Any) -> int:
    """In ROWS. A trace would guard on all of a table that it reads."""
    return ROWS.index(row_of(function))
