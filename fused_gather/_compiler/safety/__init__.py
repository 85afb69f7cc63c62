"""What keeps a compiled result right, and the ranks in step."""
