"""A convolution between two blurs."""
