"""The loop language: algorithms, schedules, and their lowering to loop nests."""
