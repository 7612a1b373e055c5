"""Make new files from a model."""
