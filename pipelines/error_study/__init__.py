"""The parts of attention_error.py."""
