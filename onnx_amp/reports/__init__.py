"""Holds the one result object, and its renderers."""
