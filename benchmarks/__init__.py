"""jdet timed beside PyTorch YOLOv5, "the peer". Each benchmark also runs without it."""
