"""What a conversion stores: the number formats, the plan, and the migrations of older files."""
