"""Rewrites of a graph that only make it faster."""
