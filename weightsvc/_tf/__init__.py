"""Moving values between checkpoints and TensorFlow models."""
