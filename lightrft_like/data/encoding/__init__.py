"""From an Example to token ids and processor outputs."""
