"""`InferenceSession`. What a serving process imports from here loads neither onnx nor networkx."""
