"""From the last hidden states to tokens and logprobs, on the device."""
