"""The losses and metrics of validation and testing."""
