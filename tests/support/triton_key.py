"""Imported before ranks fork, since Inductor's caches make each hash all of Triton."""

from triton.runtime.cache import triton_key

triton_key()
