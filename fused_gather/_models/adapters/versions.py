"""Refuses a library that lacks a private name on which a split model relies."""

import sys

_OLDEST = "5.22"
# Patches that did not fit. They stop only a program that hands that library a split model.
unpatched: list[str] = []


def require(module: object, name: str, purpose: str) -> None:
    if not hasattr(module, name):
        raise NotImplementedError(
            f"in transformers {sys.modules['transformers'].__version__}, {type(module).__name__} "
            f"has no {name}, which is needed to {purpose}; install transformers {_OLDEST} to 5.27"
        )


def require_patches(package: str) -> None:
    for target in unpatched:
        if target.startswith(f"{package}."):
            raise NotImplementedError(
                f"in {package} {sys.modules[package].__version__}, {target.replace(':', '.')} is "
                "not as a split model needs it; install transformers 5.27, accelerate 1.16 and "
                "trl 1.21, which are tested"
            )
