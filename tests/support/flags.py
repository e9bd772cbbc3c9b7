"""Flags for a video that takes a moment, and still runs sparse."""

QUICK = ("--frames", 5, "--steps", 2, "--height", 64, "--width", 64, "--min-tokens", 0, "--block-shape", "32x32")
