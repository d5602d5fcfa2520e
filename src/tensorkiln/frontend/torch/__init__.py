"""PyTorch's exported programs and TorchScript to graphs."""
