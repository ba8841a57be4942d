"""The controller's side: tensors that have only a shape, and whose operations become commands."""
