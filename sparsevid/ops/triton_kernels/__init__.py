"""The Triton kernels. They are imported on their first launch, so that sparsevid loads without Triton."""
