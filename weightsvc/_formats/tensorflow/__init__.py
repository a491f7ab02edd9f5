"""TensorFlow checkpoints and SavedModels, read without TensorFlow."""
