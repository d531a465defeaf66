"""The trainers, and the one loop that runs them."""
