"""Positions in a stream: how they move from pass to pass, and how they are saved and loaded."""
