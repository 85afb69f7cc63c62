"""What DTensor needs under `torch.compile`."""
