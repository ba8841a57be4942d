"""The actors that start a job's processes, watch them and restart them."""
