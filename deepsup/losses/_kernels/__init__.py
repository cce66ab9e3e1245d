"""The per-pixel half of the dense losses: in torch's operations over tiles and bands, and in Triton."""
