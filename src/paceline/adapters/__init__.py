"""What the adapters for transformers, Accelerate and Lightning share.

On each worker the framework runs as one process. The adapter gives it this worker's slices, and turns its backward
pass and its optimizer's step into those of a `Session`.
"""
