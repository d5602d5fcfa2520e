"""What only the C for a CPU has."""
