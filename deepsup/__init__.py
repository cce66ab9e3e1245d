"""Deep supervision for PyTorch Lightning."""
