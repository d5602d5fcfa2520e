"""`tensorkiln build`: compiles many models for many targets, within a budget of memory and cores."""
