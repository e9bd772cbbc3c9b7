"""Presets and sweeps, installed as `sparsevid.configs`."""
