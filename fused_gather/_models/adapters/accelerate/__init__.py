"""All that we know of Accelerate."""
