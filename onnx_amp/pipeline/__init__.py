"""Implements `run`, which takes a recipe through the stages, with a cache, into a folder."""
