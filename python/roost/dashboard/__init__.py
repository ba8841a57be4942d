"""Shows a run: as a page, to TensorBoard, to Prometheus and as a Perfetto trace.

All four come from one `History` of the event log. The interface is the `roost` command.
"""
