"""How the values in label files become class numbers and names."""
