"""Which term scores which head, and with what weight."""
