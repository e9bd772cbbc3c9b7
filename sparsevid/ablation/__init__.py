"""`sparsevid ablate`: renders a sweep of settings beside dense, and reports speed against quality."""
