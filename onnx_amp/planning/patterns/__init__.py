"""Numerically sensitive structures."""
