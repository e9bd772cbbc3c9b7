"""Loading a pipeline, rendering with it and saving the video: what `generate` and `ablate` share."""
