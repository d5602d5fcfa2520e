"""An Ascend C project for one operator: its kernel, its host code, and three ways to call it."""
