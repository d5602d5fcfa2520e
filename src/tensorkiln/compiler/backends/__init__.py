"""What differs between kinds of target, behind one interface."""
