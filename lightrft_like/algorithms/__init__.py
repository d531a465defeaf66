"""Pure tensor functions. Per-token tensors hold trained tokens only, so there is no padding to mask."""
