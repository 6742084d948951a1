"""`fit`, and the weighted sums over many points that it shares with the gradients."""
