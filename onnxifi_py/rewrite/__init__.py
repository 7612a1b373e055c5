"""Exact changes to a model that let a backend take more of it."""
