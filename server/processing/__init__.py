"""From what a client asks to the token ids and resolved numbers that workers take."""
