"""The workers' side: actors that hold the tensors and run the controller's commands."""
