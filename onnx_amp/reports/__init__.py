"""Holds `Report`, which is the result of every command, and its renderers."""
