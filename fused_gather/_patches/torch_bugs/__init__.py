"""Workarounds for bugs of torch that any user of it can meet, by the version that fixed them."""
