"""Files -> rows -> Example -> Prompt."""
