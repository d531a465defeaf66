"""Making a step's samples, and handing them to the passes that need them."""
