"""Measures what a conversion did to a model's answers, and repairs it."""
