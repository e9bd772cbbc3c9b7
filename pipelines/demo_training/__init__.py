"""The parts of train_demo.py: what the demo model draws, and the components around its transformer."""
