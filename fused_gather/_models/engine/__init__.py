"""How a split model's tensors are carried: what is split, its shard, and the way between them."""
