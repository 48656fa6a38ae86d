"""Reads sample inputs in the forms that users have them, and derives stress inputs from them."""
