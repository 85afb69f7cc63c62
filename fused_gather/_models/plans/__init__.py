"""Which weights `tensor_parallel` splits, and how."""
