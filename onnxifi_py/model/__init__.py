"""Read, normalise, type and write ONNX models."""
