"""Gathers of what an evaluation loop holds: batches, joined leaf by leaf, and whole samples."""

from fused_gather._evaluation.columns import gather_batch
from fused_gather._evaluation.samples import gather_samples

__all__ = ["gather_batch", "gather_samples"]
