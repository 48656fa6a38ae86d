"""Sample inputs, as users have them."""
