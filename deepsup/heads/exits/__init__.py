"""Early exits, and what each head costs."""
