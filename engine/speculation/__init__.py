"""More tokens for each read of the weights. A draft counts only if it is the token that the model itself draws."""
