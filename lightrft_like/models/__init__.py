"""Stock transformers models behind one backbone, with shared-prompt attention and a head that works in tiles."""
