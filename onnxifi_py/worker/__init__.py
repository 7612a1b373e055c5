"""Objects in another process, which may die or hang. It knows nothing of ONNX."""
