"""One result object, and its renderers."""
