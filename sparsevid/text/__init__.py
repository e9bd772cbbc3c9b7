"""Text encoders without padding, and the "sparsevid" attention back end of transformers."""
