"""The cases of bench.collective. A suite takes a tensor that is the same on all ranks."""
