"""Steps that follow the training loop: posterior sampling, calibration, quantisation and auxiliary models."""
