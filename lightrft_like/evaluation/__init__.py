"""Using a model without training it: generating, and measuring."""
