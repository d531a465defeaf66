"""How the built-in graders read keys and responses, and compare them."""
