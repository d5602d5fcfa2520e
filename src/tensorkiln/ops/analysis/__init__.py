"""Facts about values: their bounds, their sizes and their arithmetic."""
