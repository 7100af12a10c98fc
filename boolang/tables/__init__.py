"""A file to rows, and rows to a file. Nothing in here knows of a model."""
