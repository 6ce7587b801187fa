"""ONNX Runtime's training artefacts: its graphs, optimizer and checkpoint."""
