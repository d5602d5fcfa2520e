"""PTX text to the machine's program. The driver runs this in a bare Python, so it uses the standard library alone."""
