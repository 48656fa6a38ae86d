"""Applies plans to graphs. Decides nothing."""
