"""ONNX Runtime, as reference and as candidate."""
