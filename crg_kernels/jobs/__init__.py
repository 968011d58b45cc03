"""Many requests at once, with the work on each image shared between them."""
