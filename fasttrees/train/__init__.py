"""The Python drivers that train models on a Dataset."""
