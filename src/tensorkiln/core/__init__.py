"""Element types, symbolic integers, errors and target descriptions."""
