"""Plans a conversion on samples: the search for what needs more bits, and the diagnosis of drift."""
