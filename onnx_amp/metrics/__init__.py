"""Measures how far a candidate's outputs are from the reference's, and holds that to a budget."""
