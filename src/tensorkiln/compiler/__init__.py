"""The driver: options, the pipeline, back ends and caches. Importing the package itself loads none of it."""
