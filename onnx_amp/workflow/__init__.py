"""The operations that the CLI and the Python API offer, and pipelines of them."""
