# The built-in demo model, at the one size that it was trained for.
height: 128
width: 128
frames: 61
steps: 16
fps: 20
