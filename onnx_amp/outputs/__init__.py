"""Publishes all of a command's outputs together, and records whose each file is."""
