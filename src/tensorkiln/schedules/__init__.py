"""For each kernel family: its algorithm's default schedule, its config and its estimated cost."""
