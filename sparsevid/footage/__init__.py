"""A trained video transformer on real footage, which `sparsevid measure` runs dense and sparse."""
