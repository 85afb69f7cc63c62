"""What a rank computes, sends and keeps."""

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.distributed.tensor import DTensor
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count


class Arithmetic(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(not issubclass(x, FakeTensor) and x not in (Tensor, Parameter) for x in types):
            return NotImplemented
        if torch.is_inference_mode_enabled() and op.overloadpacket not in flop_registry:
            with self:  # `linear` and its kin arrive whole
                if (result := op.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        result = op(*args, **(kwargs or {}))
        if FakeTensor in types:  # DTensor is making a plan
            return result
        if "flash_attention_for_cpu" in op.name():
            is_backward = "backward" in op.name()
            shapes = [list(each.shape) for each in args[: 3 + is_backward]]
            shapes[-2][1] = shapes[-1][1] = shapes[0][1]
            self.total += (sdpa_backward_flop_count if is_backward else sdpa_flop_count)(*shapes)
        elif "grouped_mm" in op.name() and "backward" not in op.name():
            rows = args[2][-1].item() if args[1].dim() == 3 else args[0].size(0)
            depth = args[0].size(1) if args[1].dim() == 3 else args[2][-1].item()
            self.total += 2 * rows * depth * result.size(-1)
        elif op.overloadpacket in flop_registry:
            self.total += flop_registry[op.overloadpacket](*args, **(kwargs or {}), out_val=result)
        return result


class Sent(TorchDispatchMode):
    """The elements that this rank sends to others, if collectives go round a ring."""

    def __init__(self, rank, count):
        super().__init__()
        self.rank, self.count, self.total = rank, count, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(issubclass(each, DTensor) for each in types):
            return NotImplemented
        result = op(*args, **kwargs or {})
        name, others = op.__name__.strip("_"), (self.count - 1) / self.count
        if op.namespace != "aten" and name.startswith("all_to_all"):
            sizes = args[5] or [1] * self.count
            self.total += args[0].numel() * (1 - sizes[self.rank] / max(sum(sizes), 1))
        elif op.namespace != "aten" and name.startswith(("gather", "all_gather", "reduce_scatter")):
            self.total += max(result.numel(), args[0].numel()) * others
        elif op.namespace != "aten" and name.startswith(("all_reduce", "allreduce")):
            self.total += 2 * sum(x.numel() for x in tree_leaves(args[0])) * others
        elif op.namespace != "aten" and name.startswith("broadcast"):
            self.total += sum(x.numel() for x in tree_leaves(args[0])) * others
        return result


class Kept(torch.autograd.graph.saved_tensors_hooks):
    """The bytes that are kept for the backward pass, beside the weights."""

    def __init__(self, model):
        super().__init__(self._pack, lambda tensor: tensor)
        own = [x._local_tensor if isinstance(x, DTensor) else x for x in model.parameters()]
        self._seen, self.total = {each.untyped_storage().data_ptr() for each in own}, 0

    def _pack(self, tensor):
        with torch._C.DisableTorchFunction():
            storage = tensor.untyped_storage() if type(tensor) is torch.Tensor else None
        if storage is not None and storage.data_ptr() not in self._seen:
            self._seen.add(storage.data_ptr())
            self.total += storage.nbytes()
        return tensor


def kept_by(model, inputs):
    with (kept := Kept(model)):
        model(**inputs)
    return kept.total
