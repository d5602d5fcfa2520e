"""The tensor IR with its printer, verifier, interpreter and rewrite driver."""
