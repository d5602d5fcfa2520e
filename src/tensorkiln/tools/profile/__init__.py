"""Where a model's time goes, and how far each kernel is from what the machine can do."""
