"""From logits to tokens. All state here can be rebuilt from a request and the tokens generated so far."""
