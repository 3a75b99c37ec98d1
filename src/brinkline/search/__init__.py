"""The one batched loop, and what makes its passes cheap."""
