"""Metrics, TensorBoard, Weights & Biases, files of samples and health warnings."""
