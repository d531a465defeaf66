"""From a row, in any known layout, to an Example or a Pair in one normal form."""
