"""The output head fused with its cross-entropy, which never holds all the logits in float32."""
