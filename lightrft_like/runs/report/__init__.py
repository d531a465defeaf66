"""report.html: curves, samples and a verdict."""
