"""All that we know of transformers."""
