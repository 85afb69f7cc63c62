"""The ops that raise on uneven shards, on all ranks, on some supported torch."""

# These say their name and a remedy.
REFUSED = {
    *("as_strided", "as_strided.partial_views", "as_strided_copy", "as_strided_scatter", "stft"),
    *("nn.functional.linear_cross_entropy.chunked", "to_sparse"),
    *("nn.functional.linear_cross_entropy.chunked_none", "ormqr"),
    *("_batch_norm_with_update", "_native_batch_norm_legit", "item"),
}
# These fail within torch, before or after DTensor's planner, with its own error. Run them on
# full_tensor().
FAIL_IN_TORCH = {
    *("polar", "tensor_split", "masked.prod", "linalg.ldl_solve", "linalg.householder_product"),
    *("nn.functional.rms_norm", "nn.functional.cosine_similarity"),
}
# The same, only when compiled with symbolic shapes.
FAIL_TO_COMPILE = {
    "native_group_norm",  # with gradients of its statistics
    "masked.normalize",  # of some samples
    # With a fractional scale_factor:
    *("nn.functional.interpolate.linear", "nn.functional.interpolate.inter-area"),
    "nn.functional.multi_margin_loss",  # on 2.11, of one sample
}


def is_known(name, why, compiled, variant):
    if variant == "model":
        return name.startswith("as_strided") and "clone()" in why
    if name in REFUSED and "full_tensor()" in why:
        return True
    if "unhashable type: 'complex'" in why:  # DTensor's plan cache cannot hold such a scalar
        return True
    return name in FAIL_IN_TORCH or (compiled and name in FAIL_TO_COMPILE)
