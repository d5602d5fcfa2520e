"""The operators that are functions of other operators, and so need no kernel of their own."""
