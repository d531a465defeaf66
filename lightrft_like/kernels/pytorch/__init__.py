"""The operations in ordinary torch code, for any device and dtype."""
