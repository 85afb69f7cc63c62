"""`enable(keep_sharded=True)`, under which a plain tensor counts as replicated."""
