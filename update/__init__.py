"""One update of the weights: micro-batches, the forward and backward pass, optimizers and teachers."""
