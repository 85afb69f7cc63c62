"""Views that had to be gathered, and the writes that they share with their bases."""
