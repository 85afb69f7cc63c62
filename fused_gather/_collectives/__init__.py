"""The plain functions, over the table of ops, and the matmuls and the attention built on them."""
