"""SGLang, and the process that hosts it."""
