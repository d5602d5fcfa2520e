"""What is built on top of the compiler, apart from how the command line presents it."""
