"""The encoder-decoder networks that compute features for the prediction heads."""
