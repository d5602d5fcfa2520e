from gpu.phones import phone_arithmetic  # noqa: F401 (a fixture)
