"""Compile the pieces and run them in order."""
