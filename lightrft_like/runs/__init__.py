"""The output folder and the terminal: everything that a run leaves behind."""
