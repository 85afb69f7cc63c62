"""When one of torch's private names moves, only the feature that needs it fails."""

import ast
import inspect
import re
import sys

import pytest
import torch
from torch._inductor.scheduler import SchedulerNode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate

from tests.models.families import tiny
from tests.support.programs import ROOT, output_of
from tests.support.world import on_ranks
from tests.trainers.runs import launched

# Hides names from fused_gather alone: torch itself would have moved with them.
PROGRAM = """
import pkgutil, re, sys, torch, torch.distributed as dist

def resolve_name(path, resolve=pkgutil.resolve_name):
    if re.search(sys.argv[1], path):
        raise AttributeError(path)
    return resolve(path)

pkgutil.resolve_name = resolve_name
import fused_gather as fg

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
x = torch.arange(3.0)
gather = lambda x, **options: fg.gather_unpad(x, 0, 3, **options)
features = {
    "eager": lambda: fg.all_to_all_ragged(fg.gather_ragged(gather(x), 0), 0, 0, [3]),
    "async": lambda: gather(x, async_op=True) + 0,
    "grad": lambda: torch.autograd.grad(gather(y := x.clone().requires_grad_()), y, x)[0],
    "compile": lambda: torch.compile(gather, backend="aot_eager", fullgraph=True)(x),
    "enable": lambda: fg.enable() or x,
}
for name, feature in features.items():
    try:
        assert feature().equal(x)
    except Exception as error:
        assert "supports torch 2.11 to 2.16" in str(error), error
        print(name)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hidden", "failing"),
    [
        (".", ["async", "compile", "enable"]),
        ("debug|checkpoint", []),
        ("_StridedShard", ["enable"]),
    ],
)
def test_names_taken_away(hidden, failing):
    assert output_of(sys.executable, "-c", PROGRAM, hidden, cwd=ROOT).split() == failing


def test_private_names_stay_in_one_folder():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]")
    files = [path for path in ROOT.glob("fused_gather/**/*.py") if "_torch" not in path.parts]
    files.remove(ROOT / "fused_gather/_patches/table.py")
    assert len(files) > 20
    assert [path.name for path in files if private.search(path.read_text())] == []


def private_attributes():
    """Those that our code reads from an object, and does not define itself."""
    read, own = set(), {"_asdict", "_fields", "_make", "_replace"}  # a named tuple's are public
    for path in ROOT.glob("fused_gather/**/*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        suffixes = {x for each in nodes if isinstance(each, ast.JoinedStr) for x in each.values}
        cuts = [x for x in nodes if isinstance(x, ast.Call) and "removesuffix" in ast.dump(x.func)]
        suffixes |= {x for each in cuts for x in each.args}
        for node in (each for each in nodes if each not in suffixes):
            if isinstance(node, ast.FunctionDef):
                own.add(node.name)
            elif isinstance(node, ast.Attribute):
                owner = ast.unparse(node.value)
                if owner == "self" and isinstance(node.ctx, ast.Store):
                    own.add(node.attr)
                elif owner not in ("self", "ops") and "_torch" not in path.parts:
                    read.add((owner, node.attr))
            elif isinstance(node, ast.Constant) and re.fullmatch(r"_\w+", str(node.value)):
                is_of_a_library = "adapters" in path.parts  # which name theirs in strings too
                read |= {("", node.value)} if is_of_a_library else set()
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "getattr":
                read.add(("", getattr(node.args[1], "value", "")))
    ours = re.compile("_fused_gather|__")
    found = {name for owner, name in read if re.match("_[a-z]", str(name)) and not ours.match(name)}
    # Not where it may be torch's too.
    return found - (own - {"_body", "_local_tensor", "_spec"})


@pytest.mark.core
@on_ranks(1, paths=("staged",))
def test_each_private_attribute_is_listed_and_exists(world):
    import accelerate
    import diffusers
    import peft
    import transformers.trainer

    with launched(world, is_alone=True):
        accelerator = accelerate.Accelerator(cpu=True)
    llama = tiny("llama")
    dtensor = world.distribute(torch.ones(2, requires_grad=True), Replicate())
    dispatcher = dtensor._op_dispatcher
    of_objects = [
        (dtensor, "_local_tensor _op_dispatcher _spec _version _base"),
        (dtensor._spec, "_hash"),
        (dispatcher, "_allow_implicit_replication _custom_op_handlers _random_ops"),
        (dispatcher, "_dispatch_fast_path_python_tail _dispatch_get_local_results_slow_path"),
        (dispatcher.sharding_propagator, "_propagate_tensor_meta_non_cached"),
        (DeviceMesh("cpu", [0]), "_flatten_mapping _get_root_mesh"),
        ((dtensor * 2).grad_fn, "_sequence_nr _set_sequence_nr"),
        (dtensor.to_local().grad_fn, "_forward_cls"),
        (torch.library.Library, "_destroy"),
        (torch.nn.Module(), "_forward_pre_hooks _load_state_dict_pre_hooks _modules"),
        (torch.nn.Module(), "_forward_hooks"),
        (torch.ones(2), "_backward_hooks _post_accumulate_grad_hooks"),
        (sys, "_getframe"),
        (llama, "_tp_plan _device_mesh _is_distributed_loading_by_transformers"),
        (llama, "_get_static_cache_init_shape"),
        (tiny("mixtral").model.layers[0].mlp.experts, "_is_expert_parallel _apply_gate"),
        (llama.config, "_experts_implementation"),
        (accelerator, "_dataloaders"),
        (llama.config, "_attn_implementation"),
        (diffusers.FluxTransformer2DModel, "_cp_plan"),
        (torch.ones(2).untyped_storage(), "_cdata"),
        (torch.fx.Graph().placeholder("x"), "_erased"),
        (torch._inductor.config, "_micro_pipeline_tp"),
        (torch.ops.aten.mm.default, "_dispatch_cache _op_dk _schema"),
        (torch.ops.aten, "_foreach_max _foreach_norm _index_put_impl_ _local_scalar_dense"),
        (torch.ops.aten, "_log_softmax_backward_data _amp_foreach_non_finite_check_and_unscale_"),
        (torch.ops.aten, "_scaled_mm _unsafe_view"),
    ]
    missing = [
        name for each, names in of_objects for name in names.split() if not hasattr(each, name)
    ]
    assert missing == [] and "_body" in SchedulerNode._compute_attrs.__code__.co_names
    # These are there only once they are set, so their readers' sources must name them.
    of_sources = {"_hf_tp_plan": peft.tuners.lora.model}
    of_sources |= dict.fromkeys(("_loss_function", "_use_kernels"), transformers.modeling_utils)
    of_sources |= {"_eval_dataloaders": transformers.trainer}
    assert all(name in inspect.getsource(each) for name, each in of_sources.items())
    listed = {name for _, names in of_objects for name in names.split()} | {"_body", *of_sources}
    assert private_attributes() == listed, private_attributes() ^ listed
