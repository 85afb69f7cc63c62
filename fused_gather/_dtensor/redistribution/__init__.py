"""The ways between placements, with exact sizes."""
