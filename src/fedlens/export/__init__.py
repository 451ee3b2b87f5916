"""A run's model as ONNX and Core ML, each checked against PyTorch, and the phone apps."""
