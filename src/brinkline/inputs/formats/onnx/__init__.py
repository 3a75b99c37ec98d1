"""ONNX files, and their translation to torch."""
