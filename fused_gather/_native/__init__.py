"""The extension: building it, and loading it."""

from fused_gather._native.load import native

__all__ = ["native"]
