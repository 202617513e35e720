"""GNU MCSim model files."""
