"""What Inductor does with a lowered collective, beyond running it. The wire stays the same."""

from fused_gather._inductor.narrow_copies import move_copies_to_narrow_sides
from fused_gather._torch import compiler

# On the joint graph: the backward pass would otherwise keep the copies alive.
PATCH = compiler.joint_graph_patch(move_copies_to_narrow_sides)
compiler.PATCHES.append(PATCH)
