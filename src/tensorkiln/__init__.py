"""tensorkiln compiles neural networks into small native libraries."""
