"""The compiler and linker processes, and the object cache."""
