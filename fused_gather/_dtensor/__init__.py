"""What enable() routes. `fused_gather._patches` says where each function goes in torch."""
