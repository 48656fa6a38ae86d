"""Metrics and budgets."""
