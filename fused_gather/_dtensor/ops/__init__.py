"""Corrections to DTensor's ops. table.py lists them."""
