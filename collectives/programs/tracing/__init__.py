"""Python functions to programs. The public names are in collectives.ops."""
