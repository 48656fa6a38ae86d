"""Runs models and engines, builds engines, and describes devices."""
