"""Keeps a view that had to be gathered in step with the tensor that it is a view of.

Such a view is a true view of a *copy* of its base. A write to it is passed on to the base. A write
to the base is only counted, and the copy is made again when it is next read: which views are still
alive may differ between ranks, so that must not decide whether a collective runs.
"""

import contextlib
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fused_gather._dtensor import specs
from fused_gather._dtensor.aliases import lent, returned_views
from fused_gather._dtensor.ops.call import OpCall
from fused_gather._torch import first_use, names

# By a local tensor's id: the copy that it is a view of, and the id of the DTensor it was made for.
_views: dict[int, tuple["_Copy", int]] = {}


@dataclass
class _Copied:
    """A storage that has been copied."""

    num_writes: int = 0
    # Those of its copies.
    watches: weakref.WeakSet[lent.Watch] = field(default_factory=weakref.WeakSet)


_copied: weakref.WeakKeyDictionary[Any, _Copied] = weakref.WeakKeyDictionary()


class _Copy:
    def __init__(self, base: DTensor, value: DTensor) -> None:
        # Without autograd's history, which may come to hold the view.
        local = base._local_tensor
        self.base = DTensor(local, base._spec, requires_grad=local.requires_grad)
        self.value, self.storage = value, lent.storage_of(local)
        self.parent = _copy_of(base)
        self.copied = _copied.setdefault(self.storage, _Copied())
        self.num_writes = self.copied.num_writes
        # Views share their base's version, which also counts the writes of compiled graphs.
        self.version = lent.version_of(base)
        self.watch = lent.Watch(local)
        self.copied.watches.add(self.watch)

    @property
    def root(self) -> "_Copy":
        return self if self.parent is None else self.parent.root

    def is_stale(self, version: int) -> bool:
        is_written = self.num_writes != self.copied.num_writes or version > self.version
        return is_written or (self.parent is not None and self.parent.is_stale(version))

    def changing(self) -> contextlib.AbstractContextManager[None]:
        return lent.changing(self.root.storage, self.root.base.shape)

    def refresh(self, version: int) -> None:
        if not self.is_stale(version):
            return self._check_local_writes()
        with self.changing(), torch.no_grad():
            if self.parent is not None:
                self.parent.refresh(version)
            specs.assign(self.value, self.base)
        _count_write(self.value._local_tensor)
        self._note_version(version)

    def write_back(self, version: int) -> None:
        _count_write(self.value._local_tensor)
        specs.assign(self.base, self.value)
        if self.parent is not None:
            self.parent.write_back(version)
        else:
            _count_write(self.base._local_tensor)
        self._note_version(version)

    def _note_version(self, version: int) -> None:
        self.num_writes, self.version = self.copied.num_writes, max(version, self.version)
        self.watch.renew()

    def _check_local_writes(self) -> None:
        """The other ranks may not have made such a write, and would not join a gather."""
        if self.watch.is_written():
            raise RuntimeError(
                f"this is a gathered view of a DTensor of {list(self.base.shape)}, whose "
                "to_local() has been written to since; make the view again after that write, or "
                "clone() it before"
            )
        if self.parent is not None:
            self.parent._check_local_writes()


def _has_storage(local: Tensor) -> bool:
    kinds = names.FakeTensor, names.FunctionalTensor, names.AsyncCollectiveTensor
    return type(local) in (Tensor, *kinds) and local.layout == torch.strided


def _count_write(local: Tensor) -> None:
    if copied := _copied.get(lent.storage_of(local)):
        copied.num_writes += 1


def _register(results: Any, copy: _Copy) -> None:
    for each in specs.dtensors_in(results):
        local = each._local_tensor
        weakref.finalize(local, _views.pop, id(local), None).atexit = False
        _views[id(local)] = copy, id(each)


def _unlinked(tensor: DTensor) -> DTensor:
    """The same memory, as a tensor that no rule takes for a copy's view."""
    local = tensor._local_tensor
    if id(local) not in _views:
        return tensor
    return DTensor(torch.ops.aten.alias.default(local), tensor._spec, requires_grad=False)


def link(call: OpCall, value: DTensor, results: Any) -> Any:
    """Makes the views of `value`, which equals the call's tensor, act as views of that tensor."""
    if lent.storage_of(value._local_tensor) is not lent.storage_of(call.args[0]._local_tensor):
        first_use.of("gathered_view")
        _register(results, _Copy(call.args[0], value))
        returned_views.watch(_lineage)
    return names.correct_aliasing(call.op, call.args, call.kwargs, results)


def _lineage(tensor: DTensor) -> tuple[Any, Any]:
    """The storage of the tensor that this is a view of, and the copy that lies between, if any."""
    copy = _copy_of(tensor)
    return copy.root.storage if copy else lent.storage_of(names.stored_local_tensor(tensor)), copy


def refresh(tensor: DTensor, local: Tensor) -> None:
    """Runs whenever a DTensor's local tensor is read."""
    if not (_views or lent.exist()) or not (id(local) in _views or _has_storage(local)):
        return
    if not _can_compute_with(local):
        return
    copy, owner = _views.get(id(local), (None, None))
    if copy is None:
        lent.check(lent.storage_of(local), tensor.shape)
    else:
        lent.check(copy.root.storage, copy.root.base.shape, local)
        copy.refresh(lent.version_of(tensor))
    if lent.is_within_op():
        return
    if copy is not None and owner != id(tensor):  # redistribute() gives a value of its own
        lent.take_back(copy.root.storage, local)
        with names.disable_current_modes() if type(local) is Tensor else contextlib.nullcontext():
            tensor._local_tensor = local.detach().clone()
        return
    if copy is not None:
        lent.begin(copy.root.storage, local)
    if copied := _copied.get(lent.storage_of(local)):
        for watch in copied.watches:
            watch.keep_values()


def _can_compute_with(local: Tensor) -> bool:
    """A tracer also looks at its results once it has finished."""
    return not isinstance(local, names.FunctionalTensor) or names.is_functionalizing()


def _copy_of(tensor: DTensor) -> _Copy | None:
    """Unlike a read of the local tensor, this never sends."""
    return _views.get(id(names.stored_local_tensor(tensor)), (None,))[0]


def is_stale(tensor: DTensor) -> bool:
    return (copy := _copy_of(tensor)) is not None and copy.is_stale(lent.version_of(tensor))


def is_copy(tensor: Any) -> bool:
    return isinstance(tensor, DTensor) and _copy_of(tensor) is not None


def exist(call: OpCall) -> bool:
    return bool(_views)


def is_view_of_one(call: OpCall) -> bool:
    return bool(_views) and is_copy(call.args[0])


def view_again(call: OpCall) -> Any:
    (copy, _), results = _views[id(call.args[0]._local_tensor)], call.again_on(_unlinked)
    views = specs.dtensors_in(results)
    if not views or (further := _copy_of(views[0])) is None:
        _register(results, copy)
    else:  # this view was gathered too
        further = further.root
        further.parent, further.version = copy, copy.version
    return names.correct_aliasing(call.op, call.args, call.kwargs, results)


def write_through(call: OpCall) -> Any:
    if not any(map(is_copy, call.inputs)):
        for target in call.written:
            _count_write(target._local_tensor)
        return call.proceed()
    views = [(x._local_tensor, x, copy) for x in call.written if (copy := _copy_of(x))]
    for _, _, copy in views:
        pairs = zip(copy.base.shape, copy.base.stride(), strict=True)
        if any(step == 0 and size > 1 for size, step in pairs):
            raise RuntimeError(
                f"{call.op} writes to a gathered view of an expanded tensor; clone() that first"
            )
    with contextlib.ExitStack() as stack:
        for _, _, copy in views:
            stack.enter_context(copy.changing())
        results = call.again_on(_unlinked)
        # A `_foreach_` op may write to several copies of one base, and each outdates the next.
        values = [local.clone() if len(views) > 1 else None for local, _, _ in views]
        for (local, view, copy), value in zip(views, values, strict=True):
            if value is not None:
                copy.refresh(0)
                local.copy_(value)
            copy.write_back(lent.version_of(view) + 1)  # autograd has yet to count this write
    return call.own_results(results)


def is_traced(call: OpCall) -> bool:
    return names.current_fx_node() is not None


def keep_out_of_graphs(call: OpCall) -> Any:
    """A graph writes to its input's local tensor, so nobody would pass that write on."""
    storages = [lent.storage_of(each._local_tensor) for each in call.written]
    for node in names.current_fx_node().graph.find_nodes(op="placeholder"):
        traced, given = node.meta.get("example_value"), node.meta.get("grapharg")
        if (
            given
            and isinstance(traced, DTensor)
            and lent.storage_of(traced._local_tensor) in storages
        ):
            if is_copy(given.example):
                raise NotImplementedError(
                    f"{call.op} writes to a gathered view that was made outside the compiled "
                    "function; make the view within it, or write to a clone()"
                )
            names.install_guard(given.source.make_guard(_guard_against_copies))
    return call.proceed()


def _guard_against_copies(builder: Any, guard: Any) -> None:
    reasons = [f"{guard.name} is not a gathered view"]
    manager = builder.get_guard_manager(guard)
    manager.add_lambda_guard(lambda tensor: not is_copy(tensor), reasons, guard.user_stack)
